"""Reading map-style torch data sets, such as torchvision's."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from lenet.data.arrays import NamedSplits, assign_class_names, check_labels
from lenet.data.split import Split
from lenet.errors import UserError
from lenet.images.decode import open_image
from lenet.images.preprocessing import THUMBNAIL
from lenet.logs import show_progress

MAX_SIDE = 384  # pixels; the images stay in memory
RANDOM_TRANSFORM = re.compile(r"\b(Rand\w+|ColorJitter|\w*Augment\w*|AugMix|GaussianNoise)\b")
RANDOM_ADVICE = (
    "Remove it from `transform`. Augmentation goes in `augment` in train.py, or in flip= and shift=."
)
SCALING_ADVICE = (
    "Remove Normalize from `transform`, and give its numbers to fit as scaling=(means, deviations)."
)


def read_datasets(train: Any, test: Any, classes: Sequence[str] | None) -> NamedSplits:
    splits = {"train": read_dataset(train, "train")}
    train_classes = getattr(unwrap_dataset(train), "classes", None)
    if test is not None:
        splits["test"] = read_dataset(test, "test")
        test_classes = getattr(unwrap_dataset(test), "classes", None)
        if train_classes is not None and test_classes is not None:  # each ImageFolder numbers its own classes
            splits["test"] = splits["test"].remap_labels(
                [*map(str, test_classes)], [*map(str, train_classes)]
            )
    names = train_classes if classes is None else classes
    return assign_class_names(splits, None if names is None else np.array(names))


def unwrap_dataset(dataset: Any) -> Any:
    return unwrap_dataset(dataset.dataset) if isinstance(dataset, torch.utils.data.Subset) else dataset


def read_dataset(dataset: Any, name: str) -> Split:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)):
        raise UserError(f"{name} is not a non-empty map-style data set. For a DataLoader, give its .dataset.")
    transform = repr(getattr(unwrap_dataset(dataset), "transform", None))
    if random_transform := RANDOM_TRANSFORM.search(transform):
        raise UserError(f"{name} has the random transform {random_transform[0]}. {RANDOM_ADVICE}")
    if "Normalize" in transform:
        raise UserError(f"{name} normalizes its images. {SCALING_ADVICE}")
    images = np.empty(len(dataset), object)
    labels = np.empty(len(dataset), np.int64)
    for index in show_progress(range(len(dataset)), "reading", len(dataset)):
        images[index], labels[index] = read_example(dataset[index], name)
        if index < 32 and read_example(dataset[index], name)[0] != images[index]:
            raise UserError(f"{name}[{index}] differs on each read, from a random transform. {RANDOM_ADVICE}")
    check_labels(labels, name)
    return Split(np.stack([THUMBNAIL.resize_image(image) for image in images]), labels, images)


def read_example(example: Any, name: str) -> tuple[Image.Image, int]:
    try:
        source, label = example
        label = operator.index(label.item() if isinstance(label, np.ndarray) else label)
    except (TypeError, ValueError):
        raise UserError(f"each item of {name} must be (image, label), with an integer label.") from None
    if isinstance(source, torch.Tensor):
        if source.is_floating_point():
            if not -1e-3 <= source.min() <= source.max() <= 1 + 1e-3:
                raise UserError(f"{name} has values outside [0, 1]. {SCALING_ADVICE}")
            source = (source * 255).round().byte()
        pixels = source.numpy(force=True)
        source = pixels.transpose(1, 2, 0) if pixels.ndim == 3 else pixels
    with open_image(source) as image:
        image.thumbnail((MAX_SIDE, MAX_SIDE))
        return image, label

"""A data set: its classes, and its training, validation and test images."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lenet.data import arrays
from lenet.data.classes import is_cifar10
from lenet.data.split import Split
from lenet.errors import UserError
from lenet.text import format_list


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Split = field(repr=False)
    test: Split = field(repr=False)
    classes: tuple[str, ...]
    validation: Split | None = field(default=None, repr=False)
    safe_augmentations: tuple[str, ...] = ()  # those of "flip" and "distort" that are known to keep labels
    name: str = "arrays"
    test_origin: str = "the data's own"
    # Only if the data marks no test images: the index of each training and test image before the split.
    split_indices: tuple[np.ndarray, np.ndarray] | None = field(default=None, repr=False)

    @staticmethod
    def from_arrays(
        x_train: Any,
        y_train: Any,
        x_test: Any = None,
        y_test: Any = None,
        classes: Sequence[str] | None = None,
        x_val: Any = None,
        y_val: Any = None,
    ) -> "Dataset":
        """Images are uint8, N×H×W or N×H×W×3; labels are integers. The arrays are copied.

        Without test arrays, a fifth of each class is held out.
        """
        arguments = dict(zip(arrays.KEYS, (x_train, y_train, x_test, y_test), strict=True))
        arguments |= {"x_val": x_val, "y_val": y_val, "classes": classes}
        copies = {key: np.asarray(values).copy() for key, values in arguments.items() if values is not None}
        return Dataset.from_splits(*arrays.build_splits(copies))

    @staticmethod
    def from_torch(train: Any, test: Any = None, classes: Sequence[str] | None = None) -> "Dataset":
        """Read map-style torch data sets of (image, label): PIL images, or C×H×W tensors in [0, 1]."""
        from lenet.data import torch_datasets

        data = Dataset.from_splits(*torch_datasets.read_datasets(train, test, classes))
        return replace(data, name=type(train).__name__)

    @staticmethod
    def from_splits(splits: dict[str, Split], classes: tuple[str, ...]) -> "Dataset":
        """`splits` has "train", and any of "val" and "test". Without "test", "val" is the test set."""
        train, *holdouts = (splits[name] for name in ("train", "val", "test") if name in splits)
        safe_augmentations = ("flip", "distort") if is_cifar10(classes) else ()
        if holdouts:
            validation = holdouts[0] if len(holdouts) == 2 else None
            return Dataset(train, holdouts[-1], classes, validation, safe_augmentations)
        test_mask = train.select_test_images()
        return Dataset(
            train[~test_mask],
            train[test_mask],
            classes,
            safe_augmentations=safe_augmentations,
            test_origin="a fifth of each class, held out",
            split_indices=(np.flatnonzero(~test_mask), np.flatnonzero(test_mask)),
        )

    def merge_splits(self) -> Split:
        """Undo the automatic split: return all the images in their original order."""
        assert self.split_indices is not None
        pixels = np.concatenate([self.train.pixels, self.test.pixels])
        labels = np.concatenate([self.train.labels, self.test.labels])
        sources = (
            None if self.train.originals is None else np.concatenate([self.train.sources, self.test.sources])
        )
        return Split(pixels, labels, sources)[np.argsort(np.concatenate(self.split_indices))]

    def check_trainable(self) -> None:
        if len(self.classes) < 2:
            raise UserError(f"{self.name} has only the class {self.classes[0]}. Training needs two or more.")
        counts = np.bincount(self.train.labels, minlength=len(self.classes))
        if empty := [name for name, count in zip(self.classes, counts, strict=True) if not count]:
            raise UserError(f"{self.name} has no training images of the class(es) {format_list(empty)}.")
        if not len(self.test):
            raise UserError(f"{self.name} has one image a class, which leaves none to test on. Add more.")

    def format_summary(self) -> list[str]:
        counts = np.bincount(self.train.labels, minlength=len(self.classes))
        classes = [f"{name} {count:,}" for name, count in zip(self.classes, counts, strict=True)]
        validation = f"{len(self.validation):,} validation images, " if self.validation else ""
        lines = [
            f"{self.name}: {len(self.train):,} training images, {validation}"
            f"{len(self.test):,} test images ({self.test_origin})",
            f"{len(self.classes):,} classes: {format_list(classes, 20)}",
        ]
        hashes = np.concatenate([self.train.hashes, self.test.hashes])
        if copy_count := len(hashes) - len(np.unique(hashes)):
            overlap = np.isin(self.test.hashes, self.train.hashes).sum()
            lines.append(
                f"{copy_count:,} images are copies of others; {overlap:,} test images are also "
                "training images."
            )
        return lines

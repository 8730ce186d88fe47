"""Shuffled, flipped and shifted batches, cut from one uint8 tensor on the training device."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from lenet.data.split import Split
from lenet.images.preprocessing import Preprocessing, convert_to_float
from lenet.logs import logger, show_progress
from lenet.training.distributed import get_rank, get_world_size
from lenet.training.random_state import derive_seed
from lenet.training.recipes import Recipe

DISTORTIONS_PER_SHIFT = 10
MAX_PIXEL_BYTES = 2**30  # of images that are resized once and kept
MAX_TABLE_ENTRIES = 2**24

Batch = tuple[Tensor, Tensor]
# Image and augmentation indices -> a batch of inputs.
LoadFunction = Callable[[Tensor, Tensor | None], Tensor]


class ImageStore(torch.utils.data.Dataset):
    """A split at the network's input size. As a Dataset, it gives (C×H×W in [0, 1], label) on the CPU."""

    def __init__(
        self, split: Split, preprocessing: Preprocessing, device: torch.device, table: Tensor | None = None
    ) -> None:
        self.split = split
        self.preprocessing = preprocessing
        self.device = device
        self.labels = torch.from_numpy(split.labels).to(device)
        self.table = None if table is None else table.to(device)  # from make_augmentation_table

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return convert_to_float(self.read_pixels(self.split[np.array([index])]))[0], int(
            self.split.labels[index]
        )

    def read_pixels(self, split: Split) -> Tensor:
        return torch.from_numpy(self.preprocessing.select_channels(split.read_pixels(self.preprocessing)))

    @cached_property
    def pixels(self) -> Tensor | None:
        if len(self.split) * self.preprocessing.size**2 * 3 <= max(MAX_PIXEL_BYTES, self.split.pixels.nbytes):
            return self.read_pixels(self.split).to(self.device)
        logger.info("At this size the images would take too much memory, so each epoch reads them again.")
        return None

    def load_images(self, indices: Tensor, augmentation_indices: Tensor | None) -> Tensor:
        """Return N×C×H×W in [0, 1], in channels_last memory format."""
        if self.pixels is None:
            pixels = self.read_pixels(self.split[indices.cpu().numpy()]).to(self.device)
        else:
            pixels = self.pixels.index_select(0, indices)
        if augmentation_indices is not None and self.table is not None:
            pixels = (
                pixels.flatten(1)
                .gather(1, self.table.index_select(0, augmentation_indices))
                .view(pixels.shape)
            )
        return convert_to_float(pixels)


class EvalLoader:
    """Yields (images, labels) in order, without augmentation."""

    def __init__(self, dataset: ImageStore, batch_size: int, load_inputs: LoadFunction | None = None) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.load_inputs = load_inputs or dataset.load_images
        self.indices = np.arange(len(dataset))

    def __len__(self) -> int:
        return math.ceil(len(self.indices) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        for indices in torch.from_numpy(self.indices).to(self.dataset.device).tensor_split(len(self)):
            yield self.load_inputs(indices, None), self.dataset.labels.index_select(0, indices)


class TrainLoader:
    """Yields this rank's part of each shuffled (images, labels). The seed and `epoch` decide the batches."""

    def __init__(self, dataset: ImageStore, recipe: Recipe, seed: int, calibration_mask: np.ndarray) -> None:
        self.dataset = dataset
        self.recipe = recipe
        self.batch_size = recipe.batch_size
        self.seed = seed
        self.calibration_mask = calibration_mask
        # Every epoch has this many, also once the calibration images join.
        self.image_count = int((~calibration_mask).sum())
        self.load_inputs: LoadFunction = dataset.load_images
        self.epoch = 0

    def __len__(self) -> int:
        """Batches differ in size by one at most, so that no tiny one comes last."""
        return min(math.ceil(self.image_count / self.batch_size), self.image_count // get_world_size())

    def __iter__(self) -> Iterator[Batch]:
        recipe = self.recipe
        generator = torch.Generator().manual_seed(derive_seed(self.seed, self.epoch, 0))
        candidates = torch.from_numpy(
            np.flatnonzero(~self.calibration_mask | (self.epoch >= recipe.calibration_epoch))
        )
        indices = candidates[torch.randperm(len(candidates), generator=generator)[: self.image_count]]
        unflipped_count = 1 if self.dataset.table is None else len(self.dataset.table) // 2
        # Distortion leaves jagged edges, so the last epochs go without it.
        is_finishing = recipe.distort and self.epoch >= int(0.92 * recipe.epochs)
        augmentations = torch.randint(
            1 if is_finishing else unflipped_count, indices.shape, generator=generator
        )
        if recipe.flip:  # alternating flips show both sides of each image sooner than random ones do
            augmentations += (indices + self.epoch) % 2 * unflipped_count
        batches = torch.stack([indices, augmentations]).to(self.dataset.device).tensor_split(len(self), dim=1)
        for batch in show_progress(batches, f"epoch {self.epoch + 1}", len(self)):
            indices, augmentations = batch[:, get_rank() :: get_world_size()]
            images = self.load_inputs(indices, augmentations)
            if self.epoch < recipe.full_size_epoch:  # progressive resizing
                images = nn.functional.interpolate(images, scale_factor=0.75, mode="bilinear")
            yield images, self.dataset.labels.index_select(0, indices)
        self.epoch += 1


def make_augmentation_table(recipe: Recipe, preprocessing: Preprocessing) -> Tensor | None:
    """For each augmentation, unflipped and then flipped, return the source index of each of an image's bytes.

    Transforming an image of indices once makes augmenting a batch a single `gather`.
    """
    if not (recipe.shift or recipe.distort or recipe.flip):
        return None
    size = preprocessing.size
    channels = preprocessing.channels
    generator = torch.Generator().manual_seed(0)
    # The grid spans [-1, 1].
    steps = torch.arange(-recipe.shift, recipe.shift + 1).roll(-recipe.shift) * 2 / size
    offsets = torch.cartesian_prod(steps, steps).repeat(DISTORTIONS_PER_SHIFT if recipe.distort else 1, 1)
    max_count = max(2, MAX_TABLE_ENTRIES // (2 * size * size * channels))
    if len(offsets) > max_count:
        offsets = torch.cat(
            [offsets[:1], offsets[torch.randperm(len(offsets), generator=generator)[: max_count - 1]]]
        )
    noise = torch.rand(len(offsets), 2, 2, generator=generator) * 2 - 1
    noise[0] = 0  # the first augmentation is the identity
    matrices = torch.eye(2) + noise * recipe.distort * torch.tensor([[1, 2 / 3], [2 / 3, 1]])
    shape = [len(offsets), channels, size, size]
    grid = nn.functional.affine_grid(
        torch.cat([matrices, offsets[:, :, None]], 2), shape, align_corners=False
    )
    positions = (
        torch.arange(size * size * float(channels)).view(size, size, channels).permute(2, 0, 1).expand(shape)
    )
    table = nn.functional.grid_sample(positions, grid, "nearest", "reflection", align_corners=False)
    table = table.permute(0, 2, 3, 1).long()
    return torch.cat([table, table.flip(2)]).flatten(1)

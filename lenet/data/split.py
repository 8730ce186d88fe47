"""Labelled images, and a stable way to hold some of them out."""

import hashlib
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from lenet.data.classes import match_classes
from lenet.images.decode import read_pixels
from lenet.images.preprocessing import Preprocessing
from lenet.images.reader import prefetch_images

TEST_FRACTION = 0.2
AUGMENTED_VARIANT = re.compile(r"(.+)\.rf\.[0-9a-f]+\.\w+")  # as Roboflow names them: STEM_jpg.rf.HASH.jpg


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Images are identified by their thumbnails, so a split is the same for every input size."""

    pixels: np.ndarray  # N×32×32×3 uint8
    labels: np.ndarray  # N int64
    originals: np.ndarray | None = None  # N paths, N PIL images, or an array of another image size

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray | slice) -> "Split":
        originals = None if self.originals is None else self.originals[indices]
        return Split(self.pixels[indices], self.labels[indices], originals)

    @property
    def sources(self) -> np.ndarray:
        """The images at full size, in a form that `Classifier.predict` takes."""
        return self.pixels if self.originals is None else self.originals

    @cached_property
    def paths(self) -> list[str] | None:
        """Each image's file, or None if the images did not come from files."""
        return self.sources.tolist() if len(self) and isinstance(self.sources[0], str) else None

    @cached_property
    def fingerprint(self) -> str:
        """Weights and checkpoints store this text."""
        return f"{len(self)} pictures, CRC {zlib.crc32(self.labels.data, zlib.crc32(self.pixels.data)):08x}"

    @cached_property
    def hashes(self) -> np.ndarray:
        """A content hash of each image."""
        return np.frombuffer(b"".join(hashlib.sha256(image).digest()[:8] for image in self.pixels), "<u8")

    def identify_image(self, index: int) -> str | int:
        return self.paths[index] if self.paths else index

    def read_pixels(self, preprocessing: Preprocessing) -> np.ndarray:
        """Return N×size×size×3 uint8, resized from the originals."""
        if preprocessing.preserves_shape(self.pixels.shape[1:]) and preprocessing.interpolation == "bilinear":
            return self.pixels
        if self.sources.ndim > 1:
            return preprocessing.resize_images(self.sources)
        jobs = prefetch_images(self.sources, partial(read_pixels, preprocessing=preprocessing))
        return np.stack([job() for job in jobs])

    def sample_images(self, count: int) -> "Split":
        """Return at most `count` images, always the same ones."""
        return self if len(self) <= count else self[np.random.default_rng(0).permutation(len(self))[:count]]

    def is_grayscale(self) -> bool:
        chunks = (self.pixels[start : start + 256] for start in range(0, len(self), 256))
        return all((chunk == chunk[..., :1]).all() for chunk in chunks)

    def remap_labels(self, names: Sequence[str], known: Sequence[str], owner: str = "the network") -> "Split":
        """Return these images with labels that index `known` instead of `names`."""
        present, inverse = np.unique(self.labels, return_inverse=True)
        labels = np.array(match_classes([names[label] for label in present], known, owner))[inverse]
        return self if np.array_equal(labels, self.labels) else replace(self, labels=labels)

    def compute_group_keys(self) -> np.ndarray:
        """Return the lowest hash among each image's copies and augmented variants."""
        if not any(map(AUGMENTED_VARIANT.fullmatch, self.paths or ())):
            return self.hashes
        stems = [AUGMENTED_VARIANT.sub(r"\1", path) for path in self.sources]
        groupings = [np.unique(values, return_inverse=True)[1] for values in (stems, self.hashes)]
        keys = self.hashes
        while True:  # a copy can connect two sets of variants
            previous_keys = keys
            for groups in groupings:
                minimums = np.full(len(self), keys.max())
                np.minimum.at(minimums, groups, keys)
                keys = minimums[groups]
            if np.array_equal(keys, previous_keys):
                return keys

    def select_holdout(self, fraction: float, minimum: int = 0) -> np.ndarray:
        """Return a mask of the images with the lowest hashes: `fraction` of each class, never all of one.

        The choice depends on content alone, so adding an image displaces at most one other.
        """
        keys, groups = np.unique(self.compute_group_keys(), return_inverse=True)
        group_labels = np.full(len(keys), self.labels.max())
        np.minimum.at(group_labels, groups, self.labels)
        mask = np.zeros(len(keys), bool)
        boundaries = np.cumsum(np.bincount(group_labels))[:-1]
        for indices in np.split(np.argsort(group_labels, kind="stable"), boundaries):
            count = max(round(len(indices) * fraction), minimum)
            mask[indices[: min(count, len(indices) - 1)]] = True
        return mask[groups]

    def select_test_images(self) -> np.ndarray:
        return self.select_holdout(TEST_FRACTION, minimum=1)

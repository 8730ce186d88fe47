"""Batched inference. Reports and plots need no more of a classifier than this."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np

from lenet.data.split import Split
from lenet.images.framing import Framer
from lenet.images.preprocessing import convert_to_grayscale
from lenet.inference.engines import ClassifyFunction, OnnxEngine, TorchEngine
from lenet.inference.ood import compute_similarities, decode_components
from lenet.serialization.metadata import ModelMetadata


@dataclass(frozen=True)
class Prediction:
    probabilities: np.ndarray  # in class order
    out_of_distribution: bool | None  # None if the weights have no detector

    def rank_classes(self, top: int | None = None) -> dict[int, float]:
        """Return the probabilities of the `top` classes by class index, highest first."""
        indices = np.argsort(-self.probabilities, kind="stable")[:top]
        return dict(zip(indices.tolist(), self.probabilities[indices].tolist(), strict=True))


@dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    metadata: ModelMetadata
    engine: TorchEngine | OnnxEngine
    classify: ClassifyFunction | None = field(default=None, kw_only=True)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.metadata.classes

    @property
    def net(self) -> Any:
        """The plain torch network. An ONNX file has none."""
        return self.engine.net

    @cached_property
    def components(self) -> np.ndarray:
        return decode_components(self.metadata.components)

    def make_framer(self, framing: bool) -> Framer:
        return Framer(self.metadata.frame if framing else None, self.metadata.preprocessing)

    def convert_color(self, pixels: np.ndarray) -> np.ndarray:
        is_grayscale = self.metadata.grey or self.metadata.preprocessing.channels == 1
        return convert_to_grayscale(pixels) if is_grayscale else pixels

    def predict_pixels(self, images: Iterable[np.ndarray]) -> Iterator[Prediction]:
        """Yield a prediction for each size×size×3 uint8 array."""
        preprocessing = self.metadata.preprocessing
        for batch in batched(images, preprocessing.batch_size):
            inputs = preprocessing.make_inputs(self.convert_color(np.stack(batch)))
            probabilities, features = self.engine.run_batch(
                inputs, self.classify, bool(self.metadata.components)
            )
            flags = [None] * len(batch)
            if features is not None:
                similarities = compute_similarities(features, self.components)
                flags = (similarities < self.metadata.min_similarity).tolist()
            yield from map(Prediction, probabilities, flags)

    def compute_probabilities(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Return N×classes."""
        return np.stack([prediction.probabilities for prediction in self.predict_pixels(images)])


def read_framed(split: Split, framer: Framer) -> np.ndarray:
    """Return the images of `split` as prediction reads them."""
    pixels = split.read_pixels(framer.preprocessing)
    return np.stack([*map(framer.frame_if_needed, split.sources, pixels)]) if framer.frame else pixels

"""Caching a frozen backbone's features, which are the same in every epoch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lenet.errors import UserError
from lenet.images.preprocessing import convert_to_float
from lenet.logs import show_progress
from lenet.networks.introspection import Trace, is_close, preserve_modes, record_features
from lenet.training.loaders import ImageStore

MAX_FEATURE_BYTES = 2**31
MAX_SAMPLE_SIZE = 1000  # images, for standardization and out-of-distribution detection
BATCH_SIZE = 16  # fixed, so that a resumed run computes identical features


@dataclass(frozen=True)
class Head:
    """The part of a network that follows the features."""

    name: str  # of the last layer
    dropout_rates: list[float]
    log_softmax: bool

    def compute_logits(self, net: nn.Module, features: Tensor) -> Tensor:
        for rate in self.dropout_rates:
            features = nn.functional.dropout(features, rate, net.training)
        logits = net.get_submodule(self.name)(features)
        return logits.log_softmax(1) if self.log_softmax else logits


@torch.no_grad()
def find_head(net: nn.Module, trace: Trace) -> Head | None:
    """Return None unless only the last layer is trainable, and it gives the logits.

    `trace` is in eval mode.
    """
    if (
        not trace.layers
        or not isinstance((last := trace.layers[-1]).module, nn.Linear)
        or last.input.ndim != 2
    ):
        return None
    trainable = {parameter for parameter in net.parameters() if parameter.requires_grad}
    if not set(last.module.parameters()) == trainable < set(net.parameters()):
        return None
    rates = [
        call.keywords["p"]
        for call in trace.functions
        if call.name == "dropout" and call.output is last.input and "p" in call.keywords
    ]
    heads = (Head(last.name, rates, log_softmax) for log_softmax in (False, True))
    return next(
        (
            head
            for head in heads
            if is_close(head.compute_logits(net.eval(), last.input), trace.modules[-1].output)
        ),
        None,
    )


def make_cached_class(base: type[nn.Module], head: Head) -> type:
    """Return a subclass whose `forward` also takes N×features. torch's parametrizations swap classes too."""

    def forward(net: nn.Module, x: Tensor) -> Tensor:
        if x.ndim != 2:
            return base.forward(net, x)
        if getattr(x, "cache_version", None) != x._version:
            raise UserError(
                "the loop changed a batch that holds a frozen backbone's cached features, not images. "
                "Move that line into `augment`, which turns the cache off."
            )
        return head.compute_logits(net, x)

    return type(f"FeatureCached{base.__name__}", (base,), {"forward": forward, "__module__": base.__module__})


class FeatureCache:
    """The features of each image, and of its mirror image, computed on first use."""

    def __init__(
        self, store: ImageStore, net: nn.Module, head: Head, normalize: Callable[[Tensor], Tensor]
    ) -> None:
        self.store = store
        self.net = net
        self.head = head
        self.normalize = normalize
        self.tables: dict[bool, tuple[Tensor, Tensor]] = {}  # by flip: float16 values, and each row's scale

    @torch.no_grad()
    def compute_table(self, flip: bool) -> tuple[Tensor, Tensor]:
        shape = (len(self.store), self.net.get_submodule(self.head.name).in_features)
        values = torch.empty(shape, dtype=torch.float16, device=self.store.device)  # type: ignore[arg-type]
        scales = torch.empty(len(self.store), 1, device=self.store.device)
        starts = range(0, len(self.store), BATCH_SIZE)
        with preserve_modes(self.net):
            self.net.eval()
            for start in show_progress(starts, "features", len(starts)):
                rows = slice(start, start + BATCH_SIZE)
                pixels = self.store.read_pixels(self.store.split[rows]).to(self.store.device)
                with record_features(self.net, self.head.name) as features:
                    self.net(self.normalize(convert_to_float(pixels.flip(2) if flip else pixels)))
                scales[rows] = features[0].abs().amax(1, keepdim=True) + 1e-30  # keeps float16 in range
                values[rows] = features[0] / scales[rows]
        return values, scales

    def load_features(self, indices: Tensor, flip: bool = False) -> Tensor:
        if flip not in self.tables:
            self.tables[flip] = self.compute_table(flip)
        values, scales = self.tables[flip]
        indices = indices.to(self.store.device)
        return values[indices] * scales[indices]

    def sample_features(self) -> Tensor:
        """Return the features of at most MAX_SAMPLE_SIZE images, stratified by class."""
        indices = np.argsort(self.store.split.labels, kind="stable")
        return self.load_features(torch.tensor(indices[:: math.ceil(len(indices) / MAX_SAMPLE_SIZE)]))

    def load_inputs(self, indices: Tensor, augmentation_indices: Tensor | None, flip: bool = False) -> Tensor:
        """As ImageStore.load_images. Of the augmentations, only the flips apply."""
        features: Any = self.load_features(indices)
        if flip and augmentation_indices is not None and self.store.table is not None:
            is_flipped = augmentation_indices[:, None] >= len(self.store.table) // 2
            features = torch.where(is_flipped, self.load_features(indices, True), features)
        features.cache_version = features._version
        return features

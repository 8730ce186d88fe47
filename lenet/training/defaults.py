"""Adapting a recipe to the data and the network. docs/benchmarks.md measures each rule."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lenet.evaluation.metrics import is_imbalanced
from lenet.networks.introspection import ModuleCall, compute_logits
from lenet.training.recipes import Recipe

SMALL_SET = 2500  # images
ADAM_DEFAULT_LR = 0.001  # which suits large networks
LR_WITHOUT_NORMS = 0.003
OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {  # their weight decay is on another scale than Adam's
    "sgd": {"lr": 0.2, "weight_decay": 5e-4},
    "rmsprop": {"lr": 0.003, "weight_decay": 0.0},
}


@dataclass(frozen=True)
class RecipeContext:
    class_counts: np.ndarray  # of the training images
    safe_augmentations: tuple[str, ...]
    size: int  # pixels a side
    max_batch_size: int  # that fits easily in memory
    parameter_count: int  # of the trainable ones
    layers: list[ModuleCall]
    is_pretrained: bool
    has_frozen_backbone: bool  # only the last layer is trainable

    @property
    def feature_count(self) -> int:
        return self.layers[-1].module.weight.shape[1] if self.layers else 0


def adapt_recipe(recipe: Recipe, overrides: dict[str, Any], context: RecipeContext) -> Recipe:
    """Fill the settings that are not in `overrides`.

    The classic recipes, without `min_images`, are not adapted.
    """
    if "flip" not in context.safe_augmentations:  # a mirrored "b" is a "d"
        recipe = replace(recipe, flip=False)
    if "distort" not in context.safe_augmentations:  # a stretched circle is an ellipse
        recipe = replace(recipe, distort=0.0)
    if not overrides.get("aids", recipe.aids):
        recipe = replace(recipe, whiten=False, batch_norm=False, freeze_after=1.0, calibrate=False)
    if recipe.min_images:
        image_count = int(context.class_counts.sum())
        recipe = adapt_to_network(adapt_to_data(recipe, overrides, context), overrides, context)
        batch_size = min(recipe.batch_size, max(32, image_count // 32), context.max_batch_size)
        # Small batches give noisy gradients, and so need a lower rate.
        lr = recipe.lr * min(1, overrides.get("batch_size", batch_size) / recipe.batch_size) ** 0.5
        is_limited = overrides.get("limit_lr", recipe.limit_lr) and overrides.get("optimizer") != "sgd"
        if is_limited and not context.has_frozen_backbone:
            lr = min(lr, get_max_lr(context))
        epochs = min(max(recipe.epochs, math.ceil(recipe.min_images / image_count)), 20 * recipe.epochs)
        test_every = (
            1
            if overrides.get("epochs") or overrides.get("patience", recipe.patience)
            else epochs // recipe.epochs
        )
        recipe = replace(recipe, epochs=epochs, batch_size=batch_size, lr=lr, test_every=test_every)
    return replace(recipe, **overrides)


def adapt_to_data(recipe: Recipe, overrides: dict[str, Any], context: RecipeContext) -> Recipe:
    is_small = context.class_counts.sum() < SMALL_SET
    if recipe.sprint and overrides.get("epochs", 3) <= 2:  # more steps, and shorter moment averages
        recipe = replace(recipe, batch_size=recipe.batch_size * 2 // 3, betas=(0.6, 0.9))
    elif is_small:  # which overfits quickly
        recipe = replace(recipe, weight_decay=1.0, shift=max(recipe.shift, 1 if context.is_pretrained else 2))
    if is_imbalanced(context.class_counts) and overrides.get("balance", recipe.balance):
        recipe = replace(recipe, label_smoothing=0.0)  # it would give rare classes part of every label
    calibrate_after = 0.85 if is_small or context.class_counts.min() < 100 else 1.0
    return replace(recipe, calibrate_after=calibrate_after, shift=recipe.shift * max(1, context.size // 32))


def adapt_to_network(recipe: Recipe, overrides: dict[str, Any], context: RecipeContext) -> Recipe:
    if context.has_frozen_backbone:
        # Each shift would be another pass through the backbone.
        recipe = replace(recipe, shift=0, distort=0.0, lr=9 / context.feature_count, calibrate_after=0.5)
        recipe = replace(recipe, min_images=9000, epochs=12)
        if overrides.get("finetune", recipe.finetune):
            recipe = replace(recipe, shift=context.size // 12, calibrate_after=0.7)
            recipe = replace(recipe, min_images=6000, epochs=6)
            # A smoothed target is never reached, so its gradients would keep changing the backbone.
            recipe = replace(recipe, label_smoothing=0.0)
    elif context.is_pretrained:  # a high rate would erase the pretrained features
        recipe = replace(recipe, lr=0.4 * recipe.lr, min_images=recipe.min_images // 2)
    return replace(recipe, **OPTIMIZER_DEFAULTS.get(overrides.get("optimizer", ""), {}))


def get_max_lr(context: RecipeContext) -> float:
    """Adam moves every weight by about the rate. In a larger network, that moves the logits much further."""
    if context.parameter_count > 2_000_000:
        return ADAM_DEFAULT_LR
    is_small = context.parameter_count < 750_000 and len(context.layers) <= 7 and context.feature_count <= 512
    return math.inf if is_small else 2 * ADAM_DEFAULT_LR


def reduce_lr(recipe: Recipe, unnormalized_fraction: float) -> Recipe:
    """Only batch norm makes the high rate stable, and this fraction of the hidden layers has none."""
    stable_lr = LR_WITHOUT_NORMS * (20 if recipe.optimizer == "sgd" else 1)
    return replace(recipe, lr=recipe.lr * min(1, stable_lr / recipe.lr) ** unnormalized_fraction)


def detect_pretraining(net: nn.Module, inputs: Tensor, labels: Tensor) -> bool:
    """Detect weights that the caller trained or loaded, which freshly initialized aids would erase."""
    for weight in (p.detach() for p in net.parameters() if p.ndim > 1 and p.numel() > 5000):
        # Initial weights are uniform or normal, with a kurtosis of at most 3. Trained ones are heavy-tailed.
        # So is an identity initialization, whose maximum is exactly 1.
        if (weight - weight.mean()).pow(4).mean() > 4 * weight.var() ** 2 and weight.max() != 1:
            return True
    logits = compute_logits(net, inputs.contiguous())
    baseline_loss = torch.nn.functional.cross_entropy(logits.mean(0).expand_as(logits), labels)
    return bool(torch.nn.functional.cross_entropy(logits, labels) < 0.8 * baseline_loss)

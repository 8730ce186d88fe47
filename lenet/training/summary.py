"""Describing the optimizer, scheduler and loss that train.py really built, and logging a run's settings."""

from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lenet.evaluation.metrics import is_imbalanced
from lenet.logs import logger
from lenet.networks.factory import get_origin
from lenet.training import distributed
from lenet.training.plan import Plan
from lenet.training.schedule import Schedule


def inspect_loop(
    optimizer: Optimizer, scheduler: LRScheduler, criterion: Any, balance: bool
) -> dict[str, Any]:
    groups = optimizer.param_groups
    function = getattr(scheduler, "lr_lambdas", [None])[0]
    return {
        "optimizer": type(optimizer).__name__.lower(),
        "lr": max(float(group.get("max_lr", group.get("initial_lr", group["lr"]))) for group in groups),
        "weight_decay": max(float(group.get("weight_decay", 0)) for group in groups),
        "schedule": function.shape if isinstance(function, Schedule) else type(scheduler).__name__,
        "loss": getattr(criterion, "__name__", type(criterion).__name__),
        "label_smoothing": getattr(criterion, "label_smoothing", None),
        # Logit adjustment is for plain cross-entropy. With class weights, it would balance twice.
        "balance": balance and isinstance(criterion, nn.CrossEntropyLoss) and criterion.weight is None,
    }


def describe_initial_state(optimizer: Optimizer, scheduler: LRScheduler, total_steps: int) -> dict[str, Any]:
    """Return the hyperparameters before the first step, which a resumed run must repeat."""
    state: dict[str, Any] = {}
    for number, group in enumerate(optimizer.param_groups, 1):
        state |= {f"group {number}'s {key}": repr(value) for key, value in group.items() if key != "params"}
    for key, value in scheduler.state_dict().items():
        if not key.startswith("_") or key.startswith(("_schedule", "_milestones")):
            state[f"the scheduler's {key}"] = repr(value)
    for number, function in enumerate(getattr(scheduler, "lr_lambdas", ()), 1):
        state[f"group {number}'s schedule"] = [
            f"{function(total_steps * part // 7):.6g}" for part in range(7)
        ]
    return state


def log_settings(
    plan: Plan,
    recipe_name: str,
    overrides: dict[str, Any],
    loop: dict[str, Any],
    aids: list[str],
    optimizer: Optimizer,
) -> None:
    recipe = plan.recipe
    parameter_count = sum(parameter.numel() for parameter in plan.original.parameters())
    logger.info(
        f"{get_origin(plan.original).name}: {parameter_count:,} parameters. It reads {plan.preprocessing}"
    )
    logger.info(f"Training aids: {', '.join(aids) or 'none'}")

    enabled_keys = [key for key in ("distort", "bfloat16") if getattr(recipe, key)]
    keys = dict.fromkeys(["epochs", "batch_size", "flip", "shift", *overrides, *enabled_keys])
    values = {key: getattr(recipe, key) for key in keys if key not in (*loop, "size", "scaling")}
    parts = [
        f"{key.replace('_', ' ')} {('off', 'on')[value] if isinstance(value, bool) else value}"
        for key, value in values.items()
    ]
    if recipe.full_size_epoch:
        parts.append(f"images at 3/4 size before epoch {recipe.full_size_epoch + 1}")
    if recipe.finetune:
        parts.append(
            f"the backbone trains from epoch {recipe.finetune_epoch + 1} at rate {recipe.backbone_lr:g}"
        )
    if recipe.validation:
        parts.append(f"{len(plan.data.validation or ()):,} images held out to validate")
    if plan.calibration_mask.any():
        parts.append(f"{plan.calibration_mask.sum():,} images held out to calibrate")
    processes = f" × {distributed.get_world_size()}" if distributed.get_world_size() > 1 else ""
    logger.info(f"Recipe {recipe_name} on {plan.device}{processes}: {', '.join(parts)}")

    loss = loop["loss"] + (
        "" if loop["label_smoothing"] is None else f", label smoothing {loop['label_smoothing']:g}"
    )
    if is_imbalanced(np.bincount(plan.data.train.labels)):
        loss += ", classes balanced" if loop["balance"] else ", classes not balanced"
    decay = f"weight decay {loop['weight_decay']:g}"
    if loop["weight_decay"] and optimizer.param_groups[0].get("decoupled_weight_decay"):
        decay += " (decoupled, as in AdamW)"
    logger.info(
        f"Optimizer {loop['optimizer']}: rate {loop['lr']:.3g}, schedule {loop['schedule']}, {decay}. {loss}"
    )
    for key, value in loop.items():
        if overrides.get(key, value) != value:
            logger.warning(f"{key} was given as {overrides[key]}, but the code in train.py makes it {value}.")
    if aids:
        logger.info(
            "docs/how-it-works.md explains these terms. --no-aids trains the network as it is written."
        )

"""What a run settles before it changes the network: the recipe, holdouts, aids and device."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lenet.data import training_hashes
from lenet.data.dataset import Dataset
from lenet.errors import UserError
from lenet.images.preprocessing import Preprocessing
from lenet.logs import logger
from lenet.networks import introspection
from lenet.networks.factory import get_origin
from lenet.networks.validation import validate_backward, validate_network
from lenet.training import balance, defaults, devices, distributed, placement
from lenet.training.aids import TrainingAids
from lenet.training.feature_cache import Head, find_head
from lenet.training.recipes import Recipe

MAX_CALIBRATION_IMAGES = 1000
DEFAULT_VALIDATION_FRACTION = 0.1  # for `patience`
MIN_BATCH_SIZE = 8  # that a default shrinks to, for large images
MIN_NORM_BATCH_SIZE = 6  # fewer images give no useful mean and variance
ACTIVATION_BUDGET = 2**30  # bytes, for one step at the default batch size


@dataclass(frozen=True)
class Plan:
    original: nn.Module  # a CPU copy of the network before training, for trial passes
    trace: introspection.Trace
    preprocessing: Preprocessing
    recipe: Recipe
    device: torch.device
    data: Dataset  # with any validation fraction taken out of its training images
    validation_mask: np.ndarray | None  # that fraction
    calibration_mask: np.ndarray
    sample_inputs: Tensor  # enough to estimate the statistics of a patch or a layer
    placements: list[placement.Placement]
    head: Head | None  # if only the last layer is trainable
    is_pretrained: bool
    record: training_hashes.Record
    memory_format: torch.memory_format
    contiguous_after: str | None  # the module at which channels_last ends


def make_plan(
    net: nn.Module,
    data: Dataset,
    preprocessing: Preprocessing,
    recipe: Recipe,
    overrides: dict[str, Any],
    device_name: str,
    stored: dict[str, Any] | None,
    has_init: bool,
) -> Plan:
    """With the checkpoint `stored`, its recipe, holdouts and aids replace the ones that would be chosen."""
    original = introspection.copy_network(net).cpu()
    name = get_origin(net).name
    probe = introspection.make_probe_inputs(preprocessing)
    trace = introspection.trace_network(original, probe[:1])
    batch_size = overrides.get("batch_size", MIN_BATCH_SIZE if recipe.min_images else recipe.batch_size)
    bytes_per_image = check_memory(trace, min(batch_size, len(data.train)), preprocessing)
    validate_network(original, name, probe, len(data.classes))
    head = find_head(original, trace)
    requested = replace(recipe, **overrides)
    if requested.finetune and not head:
        raise UserError(
            "--finetune needs a frozen backbone under a last layer, as --model transfer has. "
            f"{name} has none."
        )
    if requested.balance and not stored and "balance" not in overrides:
        balance.check_rare_classes(data)

    records = [training_hashes.find_record(training_hashes.compute_run_id(p)) for p in original.parameters()]
    earlier_record = next(filter(None, records), None)
    hashes = np.unique(data.train.hashes)
    if earlier_record:
        hashes = np.union1d(hashes, earlier_record.hashes)
    if requested.patience and not data.validation and not requested.validation:
        if "validation" in overrides:
            raise UserError("patience needs validation images, because the test set never chooses an epoch.")
        overrides = overrides | {"validation": DEFAULT_VALIDATION_FRACTION}
    data, validation_mask = hold_out_validation(data, overrides.get("validation", recipe.validation), stored)
    sample = data.train[:: len(data.train) // (2 * preprocessing.batch_size) + 1]
    inputs = torch.from_numpy(preprocessing.make_inputs(sample.read_pixels(preprocessing)))
    placements = [] if head else placement.find_placements(original, probe)

    if stored:
        is_pretrained = False
        calibration_mask = stored["held"].numpy()
        placements = placement.select_stored_aids(original, placements, stored["net"])
        record = training_hashes.Record(
            np.union1d(hashes, stored["seen"].numpy().view("<u8")), stored.get("seen_is_complete", True)
        )
    else:
        is_pretrained = has_init or (
            not head and defaults.detect_pretraining(original, inputs, torch.tensor(sample.labels))
        )
        record = training_hashes.Record(
            hashes, earlier_record.is_complete if earlier_record else not is_pretrained
        )
        context = defaults.RecipeContext(
            class_counts=np.bincount(data.train.labels),
            safe_augmentations=data.safe_augmentations,
            size=preprocessing.size,
            max_batch_size=max(MIN_BATCH_SIZE, ACTIVATION_BUDGET // bytes_per_image),
            parameter_count=sum(p.numel() for p in original.parameters() if p.requires_grad),
            layers=trace.layers,
            is_pretrained=is_pretrained,
            has_frozen_backbone=bool(head),
        )
        recipe = defaults.adapt_recipe(recipe, overrides, context)
        recipe = replace(
            recipe,
            size=preprocessing.size,
            scaling=preprocessing.scaling,
            channels=get_origin(net).arguments.get("channels"),
        )
        fraction = min(0.1, MAX_CALIBRATION_IMAGES / len(data.train))
        if not recipe.calibrate or data.validation:
            fraction = 0
        elif recipe.calibrate_after < 1:  # these images join training later, so more can be spared
            fraction *= 2
        calibration_mask = data.train.select_holdout(fraction)
        if check_batch_size(original, recipe, int((~calibration_mask).sum()), probe) < MIN_NORM_BATCH_SIZE:
            recipe = replace(recipe, batch_norm=overrides.get("batch_norm", False))
        placements = keep_foldable(
            original, placement.select_aids(original, placements, recipe), inputs, probe
        )
        if head and recipe.whiten and recipe.aids and trace.layers[-1].module.bias is not None:
            placements = [placement.Placement(head.name, standardize=True)]
        if recipe.min_images and "lr" not in overrides:
            hidden = {call.name for call in trace.layers[:-1] if call.module.weight.requires_grad}
            unnormalized = hidden - {p.layer for p in placements if p.norm or p.has_own_norm}
            recipe = defaults.reduce_lr(recipe, len(unnormalized) / max(1, len(hidden)))

    device = devices.select_device(device_name, original, probe)
    bfloat16 = (
        recipe.bfloat16
        and devices.has_fast_bfloat16(device)
        and devices.supports_bfloat16(original, probe, device)
    )
    recipe = replace(recipe, bfloat16=bfloat16)
    return Plan(
        original,
        trace,
        preprocessing,
        recipe,
        device,
        data,
        validation_mask,
        calibration_mask,
        inputs,
        placements,
        head,
        is_pretrained,
        record,
        *select_memory_format(original, trace, probe, device, recipe.aids),
    )


def select_memory_format(
    net: nn.Module, trace: introspection.Trace, probe: Tensor, device: torch.device, allows_aids: bool
) -> tuple[torch.memory_format, str | None]:
    if device.type == "mps":  # before macOS 15, it gives wrong gradients for non-contiguous tensors
        return torch.contiguous_format, None
    if introspection.supports_channels_last(net, probe):
        return torch.channels_last, None
    if allows_aids and (module_name := placement.find_last_feature_map(trace)):
        aids = TrainingAids(introspection.copy_network(net))
        aids.end_channels_last(module_name)
        if introspection.supports_channels_last(aids.net, probe):
            return torch.channels_last, module_name
    logger.info(f"{get_origin(net).name} fails in channels_last memory format; using contiguous_format.")
    return torch.contiguous_format, None


def check_memory(trace: introspection.Trace, batch_size: int, preprocessing: Preprocessing) -> int:
    """Return the bytes for one image: the backward pass keeps three outputs for each layer."""
    byte_count = 3 * 4 * (sum(call.output.numel() for call in trace.layers) + 3 * preprocessing.size**2)
    # Windows has no sysconf, and there a run ends with "out of memory" instead.
    available = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    )
    if batch_size * byte_count > available:
        raise UserError(
            f"a batch of {batch_size:,} images of {preprocessing.size} pixels needs about "
            f"{batch_size * byte_count / 1e9:,.0f} "
            f"GB, and this machine has {available / 1e9:,.0f}. Lower --size or --batch-size."
        )
    return byte_count


def hold_out_validation(
    data: Dataset, fraction: float, stored: dict[str, Any] | None
) -> tuple[Dataset, np.ndarray | None]:
    if not fraction:
        return data, None
    if data.validation:
        raise UserError(f"{data.name} has validation images of its own, so leave out --validation.")
    mask = stored["split"]["validation"].numpy() if stored else data.train.select_holdout(fraction)
    if not mask.any():
        raise UserError(f"a validation fraction of {fraction} leaves no image to validate on. Raise it.")
    return replace(data, train=data.train[~mask], validation=data.train[mask]), mask


def check_batch_size(net: nn.Module, recipe: Recipe, image_count: int, probe: Tensor) -> int:
    """Return the size of one process's smallest batch. A batch norm fails on a single image."""
    world_size = distributed.get_world_size()
    if image_count < world_size:
        raise UserError(f"{image_count} training images are too few for {world_size} processes.")
    smallest = max(1, image_count // math.ceil(image_count / recipe.batch_size) // world_size)
    if smallest == 1:
        validate_backward(TrainingAids(introspection.copy_network(net)).net, get_origin(net).name, probe[:1])
    return smallest


def keep_foldable(
    net: nn.Module, placements: list[placement.Placement], inputs: Tensor, probe: Tensor
) -> list[placement.Placement]:
    """Add the aids to a copy and fold them.

    If its logits change, as with a nonlinear Conv2d subclass, use none.
    """
    if not any(entry.norm or entry.whiten for entry in placements):
        return placements
    aids = TrainingAids(introspection.copy_network(net))
    with introspection.silence_network(), suppress(Exception):
        for entry in placements:
            aids.add_aids(entry, inputs[:50])
        for norm in aids.list_norms():  # the initial statistics are the identity, and would hide an error
            norm.running_mean.normal_(std=0.2)
            norm.running_var.uniform_(0.1, 0.5)
        expected = introspection.compute_logits(aids.net, probe)
        aids.fold_aids()
        if introspection.reproduces_logits(aids.net, probe, expected):
            return placements
    logger.info(
        "The training aids would not fold into this network's layers, so it gets none, and a lower rate."
    )
    return []

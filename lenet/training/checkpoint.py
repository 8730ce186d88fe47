"""Saving and restoring the state of a run, for --resume. docs/formats.md lists the keys."""

import math
import platform
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lenet import files
from lenet.data.dataset import Dataset
from lenet.devices import CPU
from lenet.errors import UserError
from lenet.images.preprocessing import PARSERS
from lenet.networks import introspection
from lenet.serialization import migrations
from lenet.serialization.archive import read_archive, serialize_object
from lenet.serialization.folding import fold_state_dict
from lenet.serialization.metadata import FORMAT
from lenet.training import distributed
from lenet.training.plan import Plan
from lenet.training.random_state import isolate_random_state

Checkpoint = dict[str, Any]

LARGE_BYTES = 10**7  # writing such a file after each quick epoch would be most of a run
LARGE_INTERVAL = 10  # seconds between two such writes


class CheckpointWriter:
    """Without a path, it writes nothing."""

    def __init__(self, path: Path | None, stored: Checkpoint | None) -> None:
        self.path = path if distributed.get_rank() == 0 else None
        self.epoch = int(stored["history"][-1]["epoch"]) if stored else 0  # that the file holds
        self.next_time = -math.inf

    def is_due(self) -> bool:
        return self.path is not None and time.monotonic() >= self.next_time

    def write_checkpoint(self, state: Checkpoint) -> None:
        assert self.path
        content = serialize_object(convert_numpy_values(state | {"format": FORMAT}))
        files.write_file(self.path, content)
        self.epoch = state["history"][-1]["epoch"]
        if len(content) > LARGE_BYTES:
            self.next_time = time.monotonic() + LARGE_INTERVAL

    def describe_interruption(self) -> str:
        if self.path and self.epoch:
            return f"{self.path} holds the run up to epoch {self.epoch}. --resume (resume=True) finishes it."
        advice = "" if self.path else " To be able to resume, give fit checkpoint=PATH."
        return f"Nothing of this training was kept, and the network is as it was before it.{advice}"


def convert_numpy_values(value: Any) -> Any:
    """A schedule written with np.cos leaves NumPy numbers, which a safe load does not read."""
    if type(value) is dict:
        return {key: convert_numpy_values(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(convert_numpy_values, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def read_checkpoint(path: Path, resume: bool) -> Checkpoint | None:
    """A new run must not overwrite an interrupted one."""
    files.check_writable(path, "--out")
    if not path.exists():
        return None
    if not resume:
        raise UserError(
            f"{path} holds an interrupted run. Add --resume to finish it; "
            "to start again, delete that file or choose another --out."
        )
    match stored := read_archive(path):
        case {"format": int(version), "settings": dict(), "net": dict(), "history": list()} if (
            version <= FORMAT
        ):
            return stored
    raise UserError(f"{path} is not a checkpoint that this release can read.")


def restore_data(stored: Checkpoint | None, data: Dataset) -> tuple[Checkpoint | None, Dataset]:
    """Return the checkpoint in the current format, and `data` with the split that its run used."""
    if not stored:
        return None, data
    stored = migrations.migrate_checkpoint(stored, data)
    split = stored["split"]
    if (
        data.split_indices
        and "train" in split
        and len(split["train"]) + len(split["test"]) == len(data.train) + len(data.test)
    ):
        images = data.merge_splits()
        indices = (split["train"].numpy(), split["test"].numpy())
        data = replace(data, train=images[indices[0]], test=images[indices[1]], split_indices=indices)
    return stored, replace(data, validation=None) if split.get("ignore_validation") else data


def describe_plan(plan: Plan, stored: Checkpoint | None) -> Checkpoint:
    """Return the keys that stay the same throughout a run."""
    split = dict(zip(("train", "test"), plan.data.split_indices or (), strict=False))
    if plan.validation_mask is not None:
        split["validation"] = plan.validation_mask
    return {
        "split": stored["split"]
        if stored
        else {key: torch.from_numpy(array) for key, array in split.items()},
        "held": torch.from_numpy(plan.calibration_mask),
        "seen": torch.from_numpy(plan.record.hashes.view(np.int64)),
        "seen_is_complete": plan.record.is_complete,
        "preprocessing": {key: getattr(plan.preprocessing, key) for key in PARSERS},
        "shared_scaling": getattr(plan.original, "shared_scaling", False),
    }


def compute_signature(plan: Plan, state: dict[str, Tensor]) -> dict[str, Any]:
    """Return the plain network's logits with `state`, which show an edit.

    Train mode shows one to its dropout.
    """
    net = introspection.copy_network(plan.original)
    probe = introspection.make_probe_inputs(plan.preprocessing)
    try:
        net.load_state_dict(
            fold_state_dict(
                {key: value.cpu() if isinstance(value, Tensor) else value for key, value in state.items()}
            )
        )
    except RuntimeError:  # the loop has changed the network's structure
        return {}
    logits = introspection.compute_logits(net, probe)
    with isolate_random_state(0, CPU):
        train_logits = introspection.compute_logits(net, probe, training=True)
    # Random numbers may differ between builds, so train-mode logits are comparable only under one key.
    return {"logits": logits, f"train logits, torch {torch.__version__}, {platform.machine()}": train_logits}


def list_parameter_names(optimizer: Optimizer, net: nn.Module) -> list[str]:
    names = {parameter: name for name, parameter in net.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return [names.get(parameter, f"#{index}") for index, parameter in enumerate(parameters)]


def export_optimizer(optimizer: Optimizer, net: nn.Module) -> dict[str, Any]:
    """Return its state_dict with `state` keyed by parameter name, which does not depend on their order."""
    names = list_parameter_names(optimizer, net)
    state = optimizer.state_dict()
    return state | {"state": {names[index]: value for index, value in state["state"].items()}}


def restore_optimizer(stored: Checkpoint, optimizer: Optimizer, net: nn.Module) -> None:
    names = list_parameter_names(optimizer, net)
    by_name = migrations.migrate_optimizer_state(stored, names)
    groups = optimizer.state_dict()["param_groups"]
    if stored["scheduler"] is not None:  # otherwise the scheduler has just set the rates
        groups = [
            old | {"params": new["params"]}
            for old, new in zip(stored["optimizer"]["param_groups"], groups, strict=True)
        ]
    optimizer.load_state_dict(
        {
            "state": {i: by_name[name] for i, name in enumerate(names) if name in by_name},
            "param_groups": groups,
        }
    )


def check_unchanged(path: Path | None, stored: dict[str, Any], current: dict[str, Any]) -> None:
    if keys := [key for key in current if stored.get(key, current[key]) != current[key]]:
        raise build_resume_error(
            path, "; ".join(f"{key} was {stored[key]}, now {current[key]}" for key in keys[:4])
        )


def build_resume_error(path: Path | None, cause: str) -> UserError:
    return UserError(
        f"cannot resume {path}: {cause}. Repeat the original command, or delete that file to start again."
    )

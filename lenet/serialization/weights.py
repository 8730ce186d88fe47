"""Weights files: a network's own state_dict, with ModelMetadata in its `_metadata`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lenet import files
from lenet.data.training_hashes import compute_run_id
from lenet.errors import UserError
from lenet.networks.factory import get_origin
from lenet.networks.introspection import compute_logits, make_probe_inputs
from lenet.serialization.archive import read_archive, serialize_object
from lenet.serialization.folding import fold_state_dict
from lenet.serialization.metadata import ModelMetadata
from lenet.text import format_list, format_shape

STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net")  # in other checkpoints


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    state: dict[str, Any]
    classes: tuple[str, ...] = ()
    metadata: ModelMetadata | None = None  # only in this project's files
    logits: Tensor | None = None  # for the probe inputs
    channels: tuple[int, ...] | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.state.items() if isinstance(value, Tensor)}

    def load_into(self, net: nn.Module) -> None:
        """As load_state_dict, but ignoring key prefixes. ValueError describes a mismatch."""
        expected = net.state_dict()
        expected_keys = {strip_prefixes(key): key for key in expected}
        state = self.state
        if not state.keys() <= expected.keys() and any(strip_prefixes(key) in expected_keys for key in state):
            state = {expected_keys.get(strip_prefixes(key), key): value for key, value in state.items()}
        for key, tensor in expected.items():
            has_shape = isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor) and tensor.ndim
            if has_shape and (shape := state.get(key, tensor).shape) != tensor.shape:
                raise ValueError(f"{key} is {format_shape(shape)}, not {format_shape(tensor.shape)}")
        missing, unexpected = net.load_state_dict(state, strict=False)
        if missing:
            raise ValueError(
                f"its keys are {format_list(self.state, 4)}, and it lacks {format_list(missing, 4)}"
            )
        if set(unexpected) - {"n_averaged"}:  # AveragedModel's counter
            raise ValueError(f"the network has no {format_list(unexpected, 4)}")
        if self.metadata and hasattr(net, "shared_scaling"):
            vars(net)["shared_scaling"] = self.metadata.shared_scaling


def strip_prefixes(key: str) -> str:
    """DataParallel, torch.compile and Lightning each add a prefix."""
    return re.sub(r"^((module|_orig_mod|model)\.)+", "", key)


def build_record(net: nn.Module, metadata: ModelMetadata) -> dict[str, Any]:
    return metadata.to_record() | {
        "arguments": {"num_classes": len(metadata.classes), **get_origin(net).arguments}
    }


def check_weights_path(path: Path, option: str) -> None:
    """Weights may replace other weights, but not a file such as photos.csv."""
    files.check_writable(path, option)
    if path.suffix not in (".pth", ".pt") and path.exists() and path.stat().st_size:
        try:
            read_weights(path)
        except UserError:
            raise UserError(
                f"{path} would be overwritten, and is not a weights file. Choose another {option}."
            ) from None


def save_weights(path: Path, net: nn.Module, metadata: ModelMetadata) -> None:
    state: Any = net.state_dict()
    for key, tensor in state.items():
        if isinstance(tensor, Tensor):
            state[key] = tensor.clone(memory_format=torch.contiguous_format)
    logits = compute_logits(net, make_probe_inputs(metadata.preprocessing))
    state._metadata["lenet"] = build_record(net, metadata) | {"logits": logits}
    check_weights_path(path, "name")
    files.write_file(path, serialize_object(state), backup=True)


def read_weights(path: Path) -> WeightsFile:
    content = read_archive(path)
    state = find_state_dict(content, path)
    tensors = WeightsFile(path, state).tensors
    for key, tensor in tensors.items():
        # A view can claim billions of values, and store one.
        if (
            tensor.layout != torch.strided
            or tensor.is_meta
            or tensor.nbytes > tensor.untyped_storage().nbytes()
        ):
            raise UserError(
                f"{path} claims that {key} is {format_shape(tensor.shape)}, but holds fewer values."
            )
    try:
        folded_state = fold_state_dict(state)  # one that was saved during training has the aids
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{path} has incomplete training aids. Save the whole net.state_dict().") from error
    match getattr(state, "_metadata", None):
        case {"lenet": record}:
            metadata = ModelMetadata.from_record(record, path, compute_run_id(next(iter(tensors.values()))))
            logits = record["logits"] if isinstance(record.get("logits"), Tensor) else None
            channels = (
                record["arguments"].get("channels") if isinstance(record.get("arguments"), dict) else None
            )
            return WeightsFile(path, folded_state, metadata.classes, metadata, logits, channels)
    if {"format", "settings", "history"} <= content.keys():
        raise UserError(f"{path} is an interrupted run, not weights. Finish it with --resume.")
    return WeightsFile(path, folded_state, find_class_names(content))


def is_state_dict(value: Any) -> bool:
    items = value.items() if isinstance(value, dict) else ()
    checks = [
        isinstance(key, str) and isinstance(item, Tensor)
        for key, item in items
        if "_extra_state" not in str(key)
    ]
    return bool(checks) and all(checks)


def find_state_dict(content: Any, path: Path) -> dict[str, Any]:
    """Return `content` if it is a state_dict, or else the one inside it."""
    if is_state_dict(content):
        return content
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold weights: it is a {type(content).__name__}, not a state_dict.")
    keys = [key for key, value in content.items() if is_state_dict(value)]
    keys = [key for key in keys if key in STATE_DICT_KEYS] or keys
    if len(keys) != 1:
        cause = f"several state_dicts ({format_list(keys)})" if keys else "no state_dict of tensors"
        raise UserError(f"{path} holds {cause}. Save the weights alone: torch.save(net.state_dict(), path).")
    return content[keys[0]]


def find_class_names(content: dict[str, Any]) -> tuple[str, ...]:
    match content:
        case {"class_to_idx": dict(indices)} if sorted(map(str, indices.values())) == sorted(
            map(str, range(len(indices)))
        ):
            return tuple(str(name) for name in sorted(indices, key=lambda name: int(indices[name])))
        case {"classes": [*names]} | {"class_names": [*names]} if all(
            isinstance(name, str | int) for name in names
        ):
            return tuple(map(str, names))
    return ()

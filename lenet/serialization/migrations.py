"""Migrating files of formats 1 to 3 to the current format. No other module knows the earlier ones."""

import base64
import hashlib
import re
from typing import Any

import numpy as np

from lenet.data import training_hashes
from lenet.data.dataset import Dataset
from lenet.data.split import Split
from lenet.images.preprocessing import THUMBNAIL
from lenet.serialization.folding import WHITENED_WEIGHT, WHITENING_MATRIX, find_layers, fold_state_dict

Record = dict[str, Any]

FORMAT_2_DEEP_WIDTHS = (24, 40, 96, 256)  # the default, which was not recorded
STEP_DEPENDENT = re.compile(r"scheduler|'s (schedule|lr)$")  # the keys of `began` that the step count affects
FORMAT_2_INPUT = {"size": 32, "scaling": (0.5, 0.5)}


def decode_hashes(record: Record) -> np.ndarray:
    return np.frombuffer(base64.b64decode(record.get("seen", "")), "<u8")


def migrate_metadata(record: Record, run_id: str) -> Record:
    """For weights or ONNX. Format 2 lists the training images, which now have a separate record."""
    version = record.get("format", 1)
    if version <= 2:
        if len(hashes := decode_hashes(record)):
            run_id = run_id or hashlib.sha256(hashes.tobytes()).hexdigest()[:24]
            training_hashes.add_record(run_id, training_hashes.Record(hashes))
        record = record | {"preprocessing": FORMAT_2_INPUT, "run": run_id}
    return record | {"shared_scaling": True} if version <= 3 else record


def migrate_checkpoint(stored: Record, data: Dataset) -> Record:
    """`migrate_optimizer_state` finishes this, once the optimizer exists."""
    import torch

    if stored["format"] == 1:
        stored = stored | migrate_format_1(stored)
    if stored["format"] <= 2:
        stored = stored | migrate_format_2(stored)
    if stored["format"] > 3:
        return stored
    settings = stored["settings"]
    split: Record = {"ignore_validation": stored["format"] <= 2}
    train = data.train
    if data.split_indices:
        images = data.merge_splits()
        for train_indices, test_indices in list_legacy_splits(images):
            if images[train_indices].fingerprint == settings["training data"]:
                split |= {"train": torch.from_numpy(train_indices), "test": torch.from_numpy(test_indices)}
                train = images[train_indices]
    if settings.get("validation"):
        split["validation"] = torch.from_numpy(
            select_legacy_holdout(train.labels, settings["validation"], train.hashes)
        )
    if stored["format"] == 1:
        fraction = min(0.1, 1000 / len(train)) * (settings["calibrate"] and len(train) >= 500)
        stored["held"] = torch.from_numpy(select_legacy_holdout(train.labels, fraction))
    # These formats took more steps in each epoch once the calibration images had joined, so the default
    # scheduler's step count is recomputed.
    is_default_scheduler = settings["schedule"] == stored["began"].get("schedule", settings["schedule"])
    return stored | {
        "net": rename_aids(stored["net"]),
        "best": stored["best"] and rename_aids(stored["best"]),
        "began": {key: value for key, value in stored["began"].items() if not STEP_DEPENDENT.search(key)},
        "scheduler": None if is_default_scheduler else stored["scheduler"],
        "split": split,
        "preprocessing": {
            "size": settings["size"],
            "scaling": settings["scaling"],
            "interpolation": "bilinear",
            "crop": 0.0,
        },
        "shared_scaling": True,
    }


def rename_aids(state: Record) -> Record:
    names = {}
    for layer in find_layers(state, "weight"):
        if f"{layer}.whitening" in state:
            names[f"{layer}.weight"] = f"{layer}.{WHITENED_WEIGHT}"
            names[f"{layer}.whitening"] = f"{layer}.{WHITENING_MATRIX}"
        if f"{layer}.deviation" in state:
            names |= {f"{layer}.{key}": f"{layer}.aid_scaler.{key}" for key in ("mean", "deviation")}
        if f"{layer}.norm.running_mean" in state:
            keys = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
            names |= {f"{layer}.norm.{key}": f"{layer}.aid_norm.{key}" for key in keys}
    return {names.get(key, key): value for key, value in state.items()}


def migrate_optimizer_state(stored: Record, names: list[str]) -> Record:
    """Return each parameter's optimizer state by name. `names` are the optimizer's parameters, in order."""
    state = stored["optimizer"]["state"]
    if stored["format"] <= 2:
        old_names = {
            name: name.replace(WHITENED_WEIGHT, "weight").replace(".aid_norm.", ".norm.") for name in names
        }
        return {
            name: {key: value.contiguous() for key, value in state[old].items()}
            for name, old in old_names.items()
            if old in state
        }
    if stored["format"] == 3:  # by index, and a whitened weight came before its bias
        names = list(names)
        for index in range(1, len(names)):
            if names[index] == names[index - 1].removesuffix("bias") + WHITENED_WEIGHT:
                names[index - 1], names[index] = names[index], names[index - 1]
        return {names[index]: value for index, value in state.items() if index < len(names)}
    return state


def migrate_format_2(stored: Record) -> Record:
    import torch

    settings = stored["settings"] | FORMAT_2_INPUT
    settings["schedule"] = "linear" if settings["warmup"] else "constant"
    # SGD had no weight decay, and any other name meant Adam.
    settings |= {"weight_decay": 0.0} if settings["optimizer"] == "sgd" else {"optimizer": "adam"}
    if tuple(len(tensor) for tensor in stored["net"].values() if tensor.ndim == 4) == FORMAT_2_DEEP_WIDTHS:
        settings["channels"] = settings["channels"] or FORMAT_2_DEEP_WIDTHS

    def rename_keys(values: Record) -> Record:
        return {
            key.replace(WHITENED_WEIGHT, "weight").replace(
                "parametrizations.weight.0.matrix", "whitening"
            ): value
            for key, value in values.items()
        }

    changes: Record = {"settings": settings, "net": rename_keys(stored["net"]), "best": None}
    changes["optimizer"] = {"state": rename_keys(stored["optimizer"])}
    changes["began"] = {"optimizer": settings["optimizer"]}
    changes["seen"] = torch.tensor(decode_hashes(stored).view(np.int64))
    if stored["format"] == 1:  # always the classic LeNet, so it recorded no logits
        from lenet.networks.classic import build_classic
        from lenet.networks.introspection import compute_logits, make_probe_inputs

        classic = build_classic(len(settings["classes"]), settings["channels"])
        classic.load_state_dict(fold_state_dict(rename_aids(changes["net"])))
        changes["logits"] = compute_logits(classic, make_probe_inputs(THUMBNAIL))
    return changes


def migrate_format_1(stored: Record) -> Record:
    """Format 1 trained the classic LeNet under other layer names."""
    from torch.nn.functional import conv_transpose2d

    net = {
        key.replace("pool", "conv").replace("fc1.0.", "fc1.").replace("fc2.0.", "fc2."): tensor
        for key, tensor in stored["net"].items()
    }
    # The optimizer indexed its parameters in the network's order; Adam had the weights before the rest.
    names = [key for key in net if not key.endswith(("matrix", "running_mean", "running_var", "tracked"))]
    if stored["settings"]["optimizer"] == "adam":
        names.sort(key=lambda key: net[key].ndim == 1)
    moments = {names[index]: state for index, state in stored["optimizer"]["state"].items()}

    def move_channels_first(weight: Any) -> Any:
        """fc1 took its inputs as 5×5×channels."""
        return weight.unflatten(1, (25, -1)).transpose(1, 2).flatten(1) if weight.ndim == 2 else weight

    if "fc1.weight" not in net:
        # `best` trained it as two 3×3 convolutions. Adam restarts on their product.
        first, second = (net.pop(f"fc1.{WHITENED_WEIGHT}{index}") for index in (0, 1))
        net["fc1.weight"] = conv_transpose2d(second, first).flatten(1)
    else:
        net["fc1.weight"] = move_channels_first(net["fc1.weight"])
        moments["fc1.weight"] = {
            key: move_channels_first(value) for key, value in moments["fc1.weight"].items()
        }
    return {"net": net, "optimizer": moments, "temperature": 1.0}


def list_legacy_splits(images: Split) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the training and test indices of formats 2 and 3, and of format 1, which separated copies."""
    splits = []
    for hashes in (images.hashes, None):
        mask = select_legacy_holdout(images.labels, 0.2, hashes, minimum=1)
        train_count = len(images) - mask.sum()
        early = np.flatnonzero(mask[:train_count])
        late = train_count + np.flatnonzero(~mask[train_count:])
        order = np.arange(len(images))
        order[early], order[late] = late, early
        splits.append((order[:train_count], order[train_count:]))
    return splits


def select_legacy_holdout(
    labels: np.ndarray, fraction: float, hashes: np.ndarray | None = None, minimum: int = 0
) -> np.ndarray:
    """These formats held images out by a seeded shuffle."""
    mask = np.zeros(len(labels), bool)
    if hashes is not None:
        _, first_indices, groups = np.unique(hashes, return_index=True, return_inverse=True)
        originals = np.sort(first_indices)
        mask[originals] = select_legacy_holdout(labels[originals], fraction, minimum=minimum)
        return mask[first_indices[groups]]
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    for indices in np.split(by_class, np.cumsum(np.bincount(labels))[:-1]):
        mask[indices[: min(max(round(len(indices) * fraction), minimum), len(indices) - 1)]] = True
    return mask

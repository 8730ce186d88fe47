"""Data sets from arrays: in memory, in an .npz file, or in IDX files such as MNIST's."""

import gzip
import re
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from lenet.data.split import Split
from lenet.errors import UserError, describe_error
from lenet.images.decode import check_pixels
from lenet.images.preprocessing import THUMBNAIL
from lenet.text import format_list

NamedSplits = tuple[dict[str, Split], tuple[str, ...]]  # the splits by name, and the classes

KEYS = ("x_train", "y_train", "x_test", "y_test")
NPZ_KEYS = {"classes": "classes"} | {  # Keras's names, and MedMNIST's
    key: f"{prefix}_{'val' if split.startswith('val') else split}"
    for split in ("train", "val", "valid", "validation", "test")
    for prefix, suffix in (("x", "images"), ("y", "labels"))
    for key in (f"{prefix}_{split}", f"{split}_{suffix}")
}
MAX_CLASSES = 10_000  # larger labels are IDs, not class indices
IDX_NAME = re.compile(r"(?:.*-)?(train|t10k|test)-(images|labels)[-.]idx\d[-.]ubyte(\.gz)?")
ARRAY_ADVICE = "Read it in Python and use lenet.Dataset.from_arrays, as docs/your-data.md shows."
UNSUPPORTED_TYPES = {
    (".zip", ".tar", ".tgz", ".gz", ".7z", ".rar"): "an archive. Unpack it, and give --data the directory.",
    (".csv", ".tsv"): f"a table. For labels, give --data the directory. For pixels: {ARRAY_ADVICE}",
    (".parquet",): f"a parquet file. {ARRAY_ADVICE}",
}


def check_file_type(path: Path) -> None:
    for suffixes, advice in UNSUPPORTED_TYPES.items():
        if path.suffix.lower() in suffixes:
            raise UserError(f"{path} is {advice}")


def read_npz(path: Path) -> NamedSplits:
    if not zipfile.is_zipfile(path):
        check_file_type(path)
        raise UserError(f"{path} is not an .npz file, or is truncated. Save the arrays with numpy.savez.")
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {NPZ_KEYS[key]: file[key] for key in file if key in NPZ_KEYS}
        if not (missing := [key for key in KEYS if key not in arrays]):
            return build_splits(arrays)
    except Exception as error:  # UserError, and whatever a damaged zip raises
        cause = describe_error(error)
        if "allow_pickle" in cause:
            cause = "it holds Python objects, which could run code. Save plain arrays of numbers or strings."
        raise UserError(f"{path}: {cause}") from error
    check_file_type(path)
    raise UserError(
        f"{path}: it lacks {format_list(missing)}; it has {format_list(file.files) or 'nothing'}."
    )


def read_idx(paths: list[Path]) -> NamedSplits:
    """An IDX file holds a type code, a dimension count, the dimensions, and then the values."""
    arrays: dict[str, np.ndarray] = {}
    for path in paths:
        split, kind, is_compressed = IDX_NAME.findall(path.name)[0]
        try:
            content = gzip.decompress(path.read_bytes()) if is_compressed else path.read_bytes()
            shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
            values = np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())
        except Exception as error:
            raise UserError(f"{path} is damaged or truncated. Download it again.") from error
        if path.name.startswith("emnist-") and values.ndim == 3:  # EMNIST stores its images transposed
            values = values.transpose(0, 2, 1)
        key = ("x_" if kind == "images" else "y_") + ("train" if split == "train" else "test")
        if not np.array_equal(arrays.setdefault(key, values), values):
            raise UserError(f"{path.parent} holds more than one data set. Give each its own directory.")
    if not any("train" in key for key in arrays):
        arrays = {key.replace("test", "train"): values for key, values in arrays.items()}
    return build_splits(arrays)


def build_splits(arrays: dict[str, np.ndarray]) -> NamedSplits:
    """The splits share memory with `arrays`."""
    splits = {}
    for name in ("train", "val", "test"):
        x, y = arrays.get(f"x_{name}"), arrays.get(f"y_{name}")
        if x is not None and y is not None:
            splits[name] = build_split(x, y, name)
        elif x is not None or y is not None or name == "train":
            raise UserError(f"x_{name} and y_{name} go together. Give both.")
    return assign_class_names(splits, arrays.get("classes"))


def build_split(x: np.ndarray, y: np.ndarray, name: str) -> Split:
    x = check_pixels(x, f"x_{name}")
    if x.ndim == 4 and x.shape[3] == 1:
        x = x[..., 0]
    if not (x.ndim == 3 or (x.ndim == 4 and x.shape[3] == 3)) or 0 in x.shape:
        hint = " Move the channels last: x.transpose(0, 2, 3, 1)." if x.shape[1:2] in ((1,), (3,)) else ""
        raise UserError(f"x_{name} has shape {x.shape}, not N×H×W or N×H×W×3 with N above 0.{hint}")
    if y.shape not in ((len(x),), (len(x), 1)):
        raise UserError(f"y_{name} has shape {y.shape}, not one class index for each of {len(x)} images.")
    check_labels(y, f"y_{name}")
    pixels = THUMBNAIL.resize_images(x)
    return Split(pixels, y.reshape(-1).astype(np.int64), None if pixels.shape == x.shape else x)


def check_labels(labels: np.ndarray, name: str) -> None:
    if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or (labels % 1).any():
        raise UserError(f"{name} ({labels.dtype}) must hold integers. Names go in a `classes` array.")
    if labels.min() < 0 or int(labels.max()) >= MAX_CLASSES:
        raise UserError(
            f"{name} has labels from {labels.min()} to {labels.max()}, outside 0 to {MAX_CLASSES - 1}."
        )


def assign_class_names(splits: dict[str, Split], names: np.ndarray | None) -> NamedSplits:
    if names is None:
        # Only the labels in use become classes, so they may start at 1 or have gaps.
        names = np.unique(np.concatenate([split.labels for split in splits.values()]))
        splits = {
            key: replace(split, labels=np.searchsorted(names, split.labels)) for key, split in splits.items()
        }
    if names.ndim != 1:
        raise UserError(f"`classes` has shape {names.shape}, not one name for each class.")
    classes = tuple(name.decode() if isinstance(name, bytes) else str(name) for name in names.tolist())
    if len(set(classes)) < len(classes):
        raise UserError("`classes` has the same name twice.")
    for key, split in splits.items():
        if (largest := split.labels.max(initial=0)) >= len(classes):
            raise UserError(
                f"y_{key} has the label {largest}, but `classes` only names 0 to {len(classes) - 1}."
            )
    return splits, classes

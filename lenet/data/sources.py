"""What --data means: a public data set, the bundled sample, a directory or an .npz file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lenet.data import arrays, builtin, directories
from lenet.data.dataset import Dataset
from lenet.errors import UserError
from lenet.files import ASSETS_DIRECTORY
from lenet.logs import logger, show_logs
from lenet.text import format_list

BUILTIN_NAMES = (*builtin.SOURCES, "sample")


def load_data(
    source: str | Path,
    data_dir: str | Path = "data",
    mirrors: Sequence[str] = (),
    labels: str | Path | None = None,
) -> Dataset:
    """Load "cifar10", "fashion-mnist", "mnist", "sample", a directory or an .npz file.

    Downloads and caches go in `data_dir`. `labels` is "folders", "names[:REGEX]" or "FILE[:COLUMN]".
    """
    with show_logs():
        data = read_dataset(source, Path(data_dir).expanduser(), mirrors, str(labels) if labels else None)
        for line in data.format_summary():
            logger.info(line)
    return data


def is_directory(source: str | Path) -> bool:
    return source not in ("", *BUILTIN_NAMES) and Path(source).expanduser().is_dir()


def read_dataset(source: str | Path, data_dir: Path, mirrors: Sequence[str], labels: str | None) -> Dataset:
    path = Path(source).expanduser()
    if source in BUILTIN_NAMES and path.is_dir():
        logger.info(f"Using the built-in data set {source}. For the directory of that name, write ./{source}")
    if is_directory(source):
        data = directories.read_directory(path, data_dir, labels)
    elif source not in BUILTIN_NAMES and not path.is_file():
        raise UserError(
            f"--data {source}: no such directory or .npz file, nor one of {format_list(BUILTIN_NAMES)}."
        )
    elif labels:
        raise UserError(f"--labels goes with a directory of images, and {source} is not one.")
    elif source == "sample":
        data = Dataset.from_splits(*arrays.read_npz(ASSETS_DIRECTORY / "sample.npz"))
        data = replace(data, safe_augmentations=builtin.SOURCES["fashion-mnist"].safe_augmentations)
    elif source in BUILTIN_NAMES:
        data = builtin.load_builtin(str(source), data_dir, mirrors)
    else:
        data = Dataset.from_splits(*arrays.read_npz(path))
    return replace(data, name=str(source))

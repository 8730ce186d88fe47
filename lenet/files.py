"""The package's own files, and atomic writes: a crash or a full disk never leaves a partial file."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lenet.errors import UserError, describe_error

VERSION = "4.0.0"
PACKAGE_DIRECTORY = Path(__file__).resolve().parent
ASSETS_DIRECTORY = PACKAGE_DIRECTORY / "assets"
SIGNATURE = "lenet-demo"  # occurs near the start of every report and plot


def make_temporary_path(path: Path) -> Path:
    return path.resolve().with_name(f".lenet-{uuid.uuid4().hex}.partial")


@contextmanager
def open_atomic(path: Path, backup: bool = False) -> Iterator[BinaryIO]:
    """Write a temporary file, then rename it, so that `path` holds either the old or the new content."""
    new_path = make_temporary_path(path)
    old_path = make_temporary_path(path)
    try:
        with open_synced(new_path, mode_source=path) as file:
            yield file
        # Identical content must not replace the older backup, as when a killed run repeats its last step.
        if backup and path.exists() and path.read_bytes() != new_path.read_bytes():
            with open_synced(old_path, mode_source=path) as file:
                file.write(path.read_bytes())
        rename_file(new_path, path.resolve())  # last, when no further disk space is needed
    except OSError as error:
        raise UserError(f"cannot write {path}: {describe_error(error)}.") from error
    finally:
        if new_path.exists():
            new_path.unlink()
            old_path.unlink(missing_ok=True)
        elif old_path.exists():  # even after Ctrl-C: it is now the only copy
            rename_file(old_path, get_backup_path(path))


@contextmanager
def open_synced(path: Path, mode_source: Path) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        with suppress(OSError):  # `mode_source` does not exist, or its file system has no permissions
            shutil.copymode(mode_source, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_file(path: Path, content: bytes, backup: bool = False) -> None:
    with open_atomic(path, backup) as file:
        file.write(content)


def rename_file(source: Path, target: Path) -> None:
    for delay in (0.05, 0.2, 0.5, 1):  # on Windows, a virus scanner briefly locks a new file
        with suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(delay)
    return os.replace(source, target)


def get_backup_path(path: Path) -> Path:
    return path.with_name(path.name + ".bak")


def get_sibling_path(weights_path: Path, suffix: str) -> Path:
    """Lenet.pth gives Lenet.json; run.1 gives run.1.json, so that it differs from run.2's."""
    stem = weights_path.stem if weights_path.suffix == ".pth" else weights_path.name
    return weights_path.with_name(stem + suffix)


@contextmanager
def lock_path(path: Path, blocking: bool = False) -> Iterator[None]:
    """Exclude other runs from `path`. The operating system releases the lock of a killed process."""
    from filelock import FileLock, Timeout

    lock_file = get_sibling_path(path.resolve().with_name("." + path.resolve().name), ".lock")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(lock_file, timeout=-1 if blocking else 0))
        except Timeout:
            raise UserError(f"another run is writing {path}. Wait for it, or choose another --out.") from None
        try:
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and filelock removes it there
                lock_file.unlink()


def check_writable(path: Path, option: str) -> None:
    """Raise UserError if `path` cannot be written. Creates its directory."""
    try:
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise OSError("it is a directory" if path.is_dir() else "it is read-only or not a regular file")
        # In a read-only directory on Windows, tempfile retries for hours.
        trial_path = make_temporary_path(path)
        trial_path.parent.mkdir(parents=True, exist_ok=True)
        trial_path.touch()
        trial_path.unlink()
    except OSError as error:
        raise UserError(f"cannot write {path}: {describe_error(error)}. Choose another {option}.") from error


def has_signature(path: str | Path) -> bool:
    with open(path, "rb") as file:
        return SIGNATURE.encode() in file.read(256)


def check_report_path(path: Path, option: str) -> None:
    """A report may replace an earlier report, but never the user's own cat.png or labels.json."""
    check_writable(path, option)
    if path.exists() and path.stat().st_size and not has_signature(path):
        raise UserError(
            f"{path} would be overwritten, and this program did not make it. Move it, "
            f"or choose another {option}."
        )

"""Caching arrays on disk."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lenet import files
from lenet.errors import UserError, describe_error
from lenet.logs import logger

MAX_FILE_COUNT = 1000  # of one kind of cache


def compute_cache_key(paths: Iterable[str | Path]) -> str:
    """The key changes when a file is added, removed, renamed or edited, and with each release."""
    digest = hashlib.sha256(files.VERSION.encode())
    for path in paths:
        digest.update(os.fsencode(path))  # even of a broken link, which has an index too
        with suppress(OSError):
            status = os.stat(path)
            digest.update(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()


def read_cache(path: Path, cache_key: str) -> dict[str, np.ndarray] | None:
    with suppress(Exception), np.load(path) as file:  # any error, a bad CRC included, is a cache miss
        if str(file["stamp"]) == cache_key:
            with suppress(OSError):
                path.touch()  # eviction goes by the time of last use
            return dict(file)
    return None


def write_cache(path: Path, cache_key: str, content: str, **arrays: Any) -> None:
    """A failure is only logged. `content` describes the arrays in that message."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.open_atomic(path) as file:
            with suppress(OSError):
                os.chmod(file.name, 0o600)  # these may be thumbnails of private photos
            np.savez(file, stamp=cache_key, **arrays)
    except (UserError, OSError) as error:
        logger.warning(f"Could not write {content} to {path}: {describe_error(error.__cause__ or error)}.")


def evict_files(directory: Path, pattern: str, max_bytes: int) -> None:
    """Delete the least recently used files past `max_bytes` or MAX_FILE_COUNT. The newest always stays."""
    with suppress(OSError):  # another process may be evicting too
        total_bytes = 0
        paths = sorted(directory.glob(pattern), key=os.path.getmtime, reverse=True)
        for index, path in enumerate(paths):
            total_bytes += path.stat().st_size
            if index and (total_bytes > max_bytes or index >= MAX_FILE_COUNT):
                path.unlink()

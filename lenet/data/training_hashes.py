"""The record of the images that a network was trained on, so that scoring can identify them.

The record reveals whether a given photo was trained on. So it stays on the machine that trained, under an ID
derived from the weights.
"""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lenet import files
from lenet.data import cache

MAX_DISK_BYTES = 100 * 10**6
MAX_MEMORY_RECORDS = 100


@dataclass(frozen=True)
class Record:
    hashes: np.ndarray
    is_complete: bool = True  # False if training began from weights that have no record


memory_cache: dict[str, Record] = {}


def compute_run_id(tensor: Any) -> str:
    """Trained tensors are unique, so the start of one identifies the run in any copy of the weights."""
    return hashlib.sha256(tensor.detach().flatten()[:1000].float().cpu().numpy().tobytes()).hexdigest()[:24]


def get_record_path(run_id: str) -> Path:
    directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return directory / files.SIGNATURE / f"seen-{run_id}.npz"


def add_record(run_id: str, record: Record) -> None:
    memory_cache[run_id] = record
    if len(memory_cache) > MAX_MEMORY_RECORDS:
        del memory_cache[next(iter(memory_cache))]


def find_record(run_id: str) -> Record | None:
    if run_id in memory_cache or not re.fullmatch("[0-9a-f]+", run_id):
        return memory_cache.get(run_id)
    arrays = cache.read_cache(get_record_path(run_id), run_id)
    return Record(arrays["hashes"], bool(arrays.get("is_complete", True))) if arrays else None


def save_record(run_id: str) -> None:
    if run_id in memory_cache:
        path = get_record_path(run_id)
        cache.write_cache(path, run_id, "the record of training images", **vars(memory_cache[run_id]))
        cache.evict_files(path.parent, "seen-*.npz", MAX_DISK_BYTES)

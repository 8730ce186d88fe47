"""Reading many images."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from lenet.errors import UserError
from lenet.images.decode import ImageLike, NotAnImageError
from lenet.images.discovery import expand_pattern, has_image_extension, walk_directory
from lenet.logs import logger, show_progress
from lenet.threads import get_thread_count

Decoder = Callable[[ImageLike], np.ndarray]  # returns size×size×3 uint8


def prefetch_images(sources: Iterable[Any], decode: Decoder) -> Iterator[Callable[[], np.ndarray]]:
    """For each source, in order, yield a function that returns its pixels or raises.

    Large files start early on other threads, where Pillow's decoders run in parallel. A small file's time is
    spent in Python, which threads only slow down.
    """
    thread_count = min(get_thread_count(), 8)
    pending: deque[Callable[[], np.ndarray]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for source in sources:
            is_large = False
            with suppress(OSError):  # decoding reports the cause
                is_large = isinstance(source, str | os.PathLike) and os.path.getsize(source) > 20_000
            pending.append(pool.submit(decode, source).result if is_large else partial(decode, source))
            if len(pending) > 2 * thread_count:
                yield pending.popleft()
        yield from pending


@dataclass
class ImageReader:
    """Reads image files. An unreadable one is logged and counted, and does not stop the others."""

    decode: Decoder
    error_count: int = 0
    explicit_paths: set[str] = field(default_factory=set)  # files given by name must be images

    def log_error(self, error: object) -> None:
        self.error_count += 1
        logger.warning(f"error: {error}")

    def find_files(self, patterns: Iterable[str]) -> list[str]:
        """Keep the order of `patterns`, with each directory replaced by the files below it."""
        paths: list[str] = []
        for path in (path for pattern in patterns for path in expand_pattern(pattern)):
            if os.path.isdir(path):
                paths += (file for file in walk_directory(path, self.log_error) if os.path.basename(file))
            else:
                paths.append(path)
                self.explicit_paths.add(path)
        return paths

    def read_files(self, paths: list[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each readable image's path and pixels, in order."""
        jobs = show_progress(prefetch_images(paths, self.decode), "reading", len(paths))
        for job, path in zip(jobs, paths, strict=True):
            try:
                yield path, job()
            except UserError as error:
                expected_image = path in self.explicit_paths or has_image_extension(path)
                if expected_image or not isinstance(error, NotAnImageError):
                    self.log_error(error)

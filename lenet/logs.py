"""The package's loggers, and progress bars."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from lenet.text import escape_text

logger = logging.getLogger("lenet")
result_logger = logging.getLogger("lenet.results")  # the command lines send these to standard output


def show_progress[T](items: Iterable[T], label: str, total: int) -> Iterable[T]:
    """Show a bar on a terminal or in a notebook, and nothing in a log file."""
    if not (logger.isEnabledFor(logging.INFO) and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
        return items
    from tqdm import tqdm

    return tqdm(items, desc=label, total=total, leave=False, delay=0.5)


class EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_text(record.getMessage())


@contextmanager
def use_handler(handler: logging.Handler) -> Iterator[None]:
    handler.setFormatter(EscapingFormatter())
    previous_level = logger.level
    previous_propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = previous_propagate


@contextmanager
def show_logs() -> Iterator[None]:
    """Show the messages of an API call, unless the caller has configured the `lenet` logger."""
    if logger.handlers or logger.level:
        yield
    else:
        with use_handler(logging.StreamHandler(sys.stdout if "ipykernel" in sys.modules else sys.stderr)):
            yield

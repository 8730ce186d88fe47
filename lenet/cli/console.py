"""The terminal: results on standard output, everything else on standard error, and exit statuses."""

import errno
import io
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from lenet.errors import UserError
from lenet.logs import logger, result_logger, use_handler

OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


def clear_progress_bar() -> None:
    if sys.stderr.isatty():
        spaces = " " * (shutil.get_terminal_size().columns - 1)
        print(f"\r{spaces}\r", end="", file=sys.stderr, flush=True)


class TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        clear_progress_bar()
        print(
            self.format(record),
            file=sys.stdout if record.name == result_logger.name else sys.stderr,
            flush=True,
        )


def format_command(script: str, *arguments: object) -> str:
    """Return a command line to paste, for a checkout or an installed package, whichever is running."""
    import shlex
    import subprocess

    is_installed = os.path.basename(sys.argv[0]).startswith("lenet-")
    path = os.path.join(os.path.dirname(sys.argv[0]), f"{script}.py")
    words = [*([f"lenet-{script}"] if is_installed else ["python", path]), *map(str, arguments)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def is_closed_pipe(error: BaseException) -> bool:
    """As in `| head`. Windows reports it as EINVAL, with no file name."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (is_invalid and sys.platform == "win32")


@contextmanager
def handle_errors() -> Iterator[None]:
    """Wrap a script's main function, so that unusable input gets a message and a status, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the console cannot encode
    with use_handler(TerminalHandler()):
        try:
            yield
            sys.stdout.flush()
        except KeyboardInterrupt:
            logger.error("Interrupted.")
            sys.exit(130)
        except (UserError, OSError, MemoryError, RuntimeError) as error:
            if is_closed_pipe(error):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                sys.exit(141)
            if isinstance(error, UserError | OSError):
                for line in (f"error: {error}", *getattr(error, "__notes__", ())):
                    logger.error(line)
            elif isinstance(error, MemoryError) or any(text in str(error) for text in OUT_OF_MEMORY_MESSAGES):
                logger.error(
                    "error: out of memory. Try a smaller --batch-size, a smaller network or fewer images."
                )
            else:
                raise
            sys.exit(1)

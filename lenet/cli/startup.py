"""Process-wide settings, made only when one of our scripts is the program, and before torch loads."""

import atexit
import ctypes
import gc
import os
import platform
import signal
import sys
import warnings
from types import TracebackType

from lenet.scripts import import_script
from lenet.threads import WAIT_SETTINGS, can_monitor_load

MAX_PIXELS = 260_000_000  # phones take photos of 200 megapixels


def configure_process() -> None:
    # Imports create long-lived objects, so frequent garbage collection only slows them.
    gc.set_threshold(300_000, 20, 100)
    atexit.register(freeze_heap)
    if not can_monitor_load() and not any(name in os.environ for name in WAIT_SETTINGS):
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads bring a busy machine to a crawl
    configure_allocator()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that partial files are cleared away
    sys.excepthook = handle_early_interrupt

    from PIL import Image

    Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2  # Pillow warns above this number, and refuses above twice it
    warnings.filterwarnings("ignore", module=r"PIL\.")  # about sizes and metadata, never about the pixels


def freeze_heap() -> None:
    """Exempt existing objects from garbage collection at exit, which takes half a second with torch."""
    if "triton" not in sys.modules:  # torch.optim imports it, and it reports its frozen objects as leaks
        gc.freeze()


def handle_early_interrupt(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    """For the second in which torch loads, before `main` is there to catch it."""
    if kind is KeyboardInterrupt:
        os._exit(130)
    sys.__excepthook__(kind, error, trace)


def configure_allocator() -> None:
    """Stop glibc from giving each step's buffers back to Linux, only to ask for them in the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 256 << 20)
        libc.mallopt(mmap_threshold, 32 << 20)


def run_script(name: str) -> int:
    configure_process()
    return import_script(name).main()


def run_train() -> int:
    return run_script("train")


def run_predict() -> int:
    return run_script("predict")

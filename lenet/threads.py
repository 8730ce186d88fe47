"""Sharing the processor with other programs. Importing this loads no torch."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CGROUP, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
WAIT_SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")


def get_affinity_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def read_cpu_quota() -> float:
    """How many processors' worth of time a container or a service may use."""
    directories, limits = [CGROUP], [math.inf]
    with suppress(OSError):
        own_group = Path(OWN_CGROUPS.read_text().rpartition("0::/")[2].strip())
        directories += [CGROUP / group for group in (own_group, *own_group.parents)]
    path_groups = [[directory / "cpu.max"] for directory in directories]
    path_groups.append([CGROUP / "cpu/cpu.cfs_quota_us", CGROUP / "cpu/cpu.cfs_period_us"])
    for paths in path_groups:
        with suppress(OSError, ValueError):  # no such file, or it says "max"
            allowed, period = (int(word) for path in paths for word in path.read_text().split())
            limits.append(allowed / period if allowed > 0 else math.inf)
    return min(limits)


def get_thread_count() -> int:
    """How many threads to run: the user's own setting, or else what affinity and quota leave."""
    with suppress(KeyError, ValueError):
        return max(1, int(os.environ["OMP_NUM_THREADS"].split(",")[0]))
    return max(1, round(min(get_affinity_count(), read_cpu_quota())))


def read_run_queue_seconds() -> float:
    """How long our threads have been ready to run while others had the processors. Needs Linux."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            total += int(path.read_text().split()[1])
    return total / 1e9


def can_monitor_load() -> bool:
    return os.path.exists("/proc/self/schedstat")


@contextmanager
def limit_threads() -> Iterator[None]:
    """Keep torch within our share of the processor, and from spinning while others want it."""
    import torch

    previous_count = torch.get_num_threads()
    if previous_count > get_thread_count() and "MKL_NUM_THREADS" not in os.environ:
        torch.set_num_threads(get_thread_count())
    threads, finished = torch.get_num_threads(), threading.Event()
    monitor = threading.Thread(target=monitor_load, args=(threads, finished), daemon=True)
    if threads > 1 and can_monitor_load() and not any(name in os.environ for name in WAIT_SETTINGS):
        monitor.start()
    try:
        yield
    finally:
        finished.set()
        if monitor.is_alive():
            monitor.join()
        if threads != previous_count:
            torch.set_num_threads(previous_count)


def monitor_load(threads: int, finished: threading.Event) -> None:
    """Stop OpenMP's threads from spinning between operations while the machine is busy.

    Spinning saves a tenth on an idle machine, but on a busy one takes CPU time from the awaited thread.
    Its setting is read only at start-up. GNU OpenMP also stops spinning whenever it has more threads than
    processors, so this adds idle ones. They do no work, so a seed still gives the same weights.
    """
    import torch

    def create_idle_team(idle_event: threading.Event) -> None:
        torch.ones(1 << 16).add_(1)  # a thread's first parallel operation starts its own team
        idle_event.wait()

    idle_threads: list[threading.Thread] = []
    idle_event, last_busy, queued = threading.Event(), -math.inf, read_run_queue_seconds()
    while True:
        stop = finished.wait(0.1)
        queued, previous_queued = read_run_queue_seconds(), queued
        if queued - previous_queued > 0.03:
            last_busy = time.monotonic()
        if stop or time.monotonic() - last_busy > 1:
            idle_event.set()
            while idle_threads:
                idle_threads.pop().join()
            if stop:
                return
        elif not idle_threads:
            idle_event.clear()
            for _ in range(max(0, get_affinity_count() - threads) // (threads - 1) + 1):
                idle_threads.append(
                    threading.Thread(target=create_idle_team, args=(idle_event,), daemon=True)
                )
                idle_threads[-1].start()

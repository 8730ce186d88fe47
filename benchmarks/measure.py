"""Timing a whole process, start-up included."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
TRAIN, PREDICT = BENCHMARK_DIRECTORY.parent / "train.py", BENCHMARK_DIRECTORY.parent / "predict.py"


@dataclass(frozen=True)
class Timing:
    seconds: float
    megabytes: float  # peak resident memory
    output: str
    report: dict[str, Any]  # Lenet.json, if the process wrote one


def time_process(
    *arguments: object, directory: Path | None = None, python: object = sys.executable
) -> Timing:
    """Run Python with these arguments, in `directory` or else an empty one. Needs Linux or macOS."""
    # Python's defaults for buffering and bytecode, as users have them.
    environment = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE")
    } | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(BENCHMARK_DIRECTORY.parent)}
    with (
        tempfile.TemporaryDirectory() as scratch,
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as err,
    ):
        command, directory = [str(python), *map(str, arguments)], directory or Path(scratch)
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        out.seek(0)
        err.seek(0)
        if status:
            raise SystemExit(f"{' '.join(command)} failed:\n{err.read()}")
        report = json.loads(path.read_text()) if (path := directory / "Lenet.json").exists() else {}
        return Timing(
            seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024), out.read(), report
        )


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_accuracies(accuracies: list[float]) -> str:
    each = f" ({', '.join(f'{100 * a:.1f}' for a in accuracies)})" if len(accuracies) > 1 else ""
    return f"{fmean(accuracies):.2%}{each}"

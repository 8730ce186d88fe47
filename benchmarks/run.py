"""Time our scripts beside the classic ones, as whole processes, and print Markdown tables."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median

from measure import (
    BENCHMARK_DIRECTORY,
    PREDICT,
    TRAIN,
    Timing,
    format_accuracies,
    print_header,
    print_row,
    time_process,
)

WEIGHTS = BENCHMARK_DIRECTORY.parent / "lenet/assets/pretrained.pth"
CPU = ("--device", "cpu")
JOBS = {  # options, and the most seeds to run
    "default": ("", 5),
    "one-epoch": ("--epochs 1", 5),
    "best": ("--recipe best", 1),
    "deep": ("--model deep", 5),
    "deep-best": ("--model deep --recipe best", 1),
    "resnet": ("--model resnet", 1),
    "resnet-best": ("--model resnet --recipe best", 1),
    "textbook": ("--model benchmarks/classic_model.py", 1),
    "textbook-view": ("--model benchmarks/classic_view_model.py", 1),
    "demo": ("--recipe demo", 1),
}
QUICK = ("default", "one-epoch", "deep", "textbook", "textbook-view")
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
LINES = {"LeNet": ("one-epoch", "default", "best"), "--model deep": ("deep", "deep-best")}
LINES["--model resnet"] = ("resnet", "resnet-best")
FROM_PYTHON = """
import lenet, pathlib, sys
weights, source = map(pathlib.Path, sys.argv[1:])
lenet.load(weights).predict(sorted(source.rglob("*.jpg")) if source.is_dir() else source)
"""


EVERY_LAYER = """
from lenet.cli.startup import configure_process; configure_process()
import lenet, sys
trained = lenet.fit(lenet.LeNet(), lenet.load_data(sys.argv[1]), epochs=4, freeze_after=1, device="cpu")
print(*(row["seconds"] for row in trained.history[:3]))
"""


def has_avx512() -> bool:
    import torch

    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def parse_epochs(run: Timing) -> list[list[float]]:
    """What the classic and compiled scripts print after each epoch: its number, accuracy and seconds."""
    return [[float(word) for word in line.split()] for line in run.output.splitlines()]


def time_training(options: argparse.Namespace) -> None:
    classic: list[Timing] = []
    ours: dict[str, list[Timing]] = {name: [] for name in options.jobs}
    other_runs: dict[str, list[Timing]] = {
        name: [] for name in options.jobs if options.beside and name in QUICK
    }
    for seed in range(options.seeds):  # taking turns spreads the machine's drift over both sides
        classic.append(
            time_process(BENCHMARK_DIRECTORY / "classic_train.py", options.data, seed, options.device)
        )
        for name in options.jobs:
            if seed < JOBS[name][1]:
                out = options.keep / f"{name}-{seed}"
                out.mkdir(parents=True, exist_ok=True)
                arguments = ("--data", options.data, "--seed", seed, "--device", options.device)
                words = [
                    BENCHMARK_DIRECTORY.parent / word if "/" in word else word
                    for word in JOBS[name][0].split()
                ]
                ours[name].append(time_process(TRAIN, *arguments, *words, directory=out))
                if name in other_runs:
                    other_runs[name].append(time_process(options.beside / "train.py", *arguments, *words))

    epochs = [parse_epochs(run) for run in classic]
    seconds = fmean(run.seconds for run in classic)
    results = {"classic script": (classic, [run[-1][1] for run in epochs])}
    for name, runs in ours.items():
        results[f"`train.py {JOBS[name][0]}".strip() + "`"] = runs, [run.report["accuracy"] for run in runs]
        if beside := other_runs.get(name):
            results[f"{name}, {options.beside.name}"] = beside, [run.report["accuracy"] for run in beside]
    print_header("Run", "Accuracy (each seed)", "Seconds", "Speed-up", "Peak MB", "Calibration error")
    for name, (runs, accuracies) in results.items():
        time, memory = fmean(run.seconds for run in runs), max(run.megabytes for run in runs)
        error = f"{max(run.report['calibration_error'] for run in runs):.3f}" if runs[0].report else ""
        print_row(
            name,
            format_accuracies(accuracies),
            f"{time:.1f}",
            f"{seconds / time:.2f}×",
            f"{memory:.0f}",
            error,
        )

    if "default" in ours and options.rivals and options.device == "cpu":
        compiled = {
            "`torch.compile` loop": [time_process(BENCHMARK_DIRECTORY / "compiled_train.py", options.data)]
        }
        rates = {  # the first epoch warms up or compiles
            name: [epoch[2] for run in runs for epoch in parse_epochs(run)[1:]]
            for name, runs in {"classic script": classic, **compiled}.items()
        }
        every_layer = time_process("-c", EVERY_LAYER, options.data)
        rates["`train.py`, with no freezing"] = [float(word) for word in every_layer.output.split()[1:]]
        print_header("An epoch with every layer learning", "Seconds")
        for name, times in rates.items():
            print_row(name, f"{median(times):.2f}")
    if options.plot:
        # The classic script's curve is its first run, epoch by epoch, after its start-up.
        left = [sum(epoch[2] for epoch in epochs[0][i + 1 :]) for i in range(len(epochs[0]))]
        curve = [(classic[0].seconds - rest, epoch[1]) for rest, epoch in zip(left, epochs[0], strict=True)]
        draw_plot(options.plot, curve, ours)


def draw_plot(path: Path, classic: list[tuple[float, float]], ours: dict[str, list[Timing]]) -> None:
    from matplotlib.figure import Figure

    classic_seconds = classic[-1][0]
    axes = (figure := Figure(figsize=(7, 4), layout="constrained")).subplots()
    for label, names in LINES.items():
        jobs = {JOBS[name][0].removeprefix(label) or "default": ours[name] for name in names if name in ours}
        ratios = [fmean(run.seconds for run in runs) / classic_seconds for runs in jobs.values()]
        accuracies = [100 * fmean(run.report["accuracy"] for run in runs) for runs in jobs.values()]
        axes.plot(ratios, accuracies, "o-", label=f"train.py, {label}: whole runs")
        for name, x, y in zip(jobs, ratios, accuracies, strict=True):
            offset = (-50, 6) if "resnet" in label else (2, -12)  # its line lies just above deep's
            axes.annotate(name, (x, y), offset, textcoords="offset points", size=9)
    ratios = [seconds / classic_seconds for seconds, _ in classic]
    axes.plot(ratios, [100 * accuracy for _, accuracy in classic], "o-", label="classic script, by epoch")
    axes.set(xscale="log", xlabel="time, in runs of the classic script", ylabel="test accuracy, %")
    axes.margins(0.15, 0.08)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def time_prediction(inputs: Path, beside: Path | None) -> None:
    onnx, cat = inputs / "net.onnx", BENCHMARK_DIRECTORY.parent / "data/cat.jpg"
    time_process(PREDICT, "--weights", WEIGHTS, "--export", onnx)
    others = [beside.name, f"{beside.name}, `.onnx`"] if beside else []
    if beside:
        time_process(beside / "predict.py", "--pretrained", "--export", inputs / "other.onnx")
    print_header(
        "Seconds (speed-up)", "Classic", "`predict.py`", "with `.onnx`", "`lenet.load().predict`", *others
    )
    cases = (
        ("one image", cat, 7),
        ("10,000 small JPEGs", inputs / "small/test", 3),
        ("200 photos of 12 MP", inputs / "photos", 3),
    )
    for name, source, repeats in cases:
        commands: list[tuple] = [(BENCHMARK_DIRECTORY / "classic_predict.py", WEIGHTS, source)]
        commands += [(PREDICT, source, "--weights", weights) for weights in (WEIGHTS, onnx)]
        commands += [("-c", FROM_PYTHON, WEIGHTS, source)]
        if beside:
            commands += [(beside / "predict.py", source, "--pretrained")]
            commands += [(beside / "predict.py", source, "--weights", inputs / "other.onnx")]
        rounds = [[time_process(*command).seconds for command in commands] for _ in range(repeats)]
        classic, *ours = map(median, zip(*rounds, strict=True))
        print_row(name, f"{classic:.2f}", *(f"{t:.2f} ({classic / t:.1f}×)" for t in ours))


def time_under_load(data: Path, inputs: Path) -> None:
    def time_alone(command: tuple) -> float:
        return time_process(*command).seconds

    def time_beside_loop(command: tuple) -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
            try:
                return time_alone(command)
            finally:
                loop.kill()

    def time_concurrently(command: tuple) -> float:
        with ThreadPoolExecutor(2) as pool:
            return max(pool.map(time_alone, [command] * 2))

    print_header("Seconds (times alone)", "Alone", "Beside a busy process", "Two at once")
    commands = {
        "`train.py --epochs 1`": (TRAIN, *CPU, "--data", data, "--epochs", 1),
        "`predict.py`, 10,000 small JPEGs": (PREDICT, inputs / "small/test", "--pretrained"),
    }
    for name, command in commands.items():
        rounds = [
            [way(command) for way in (time_alone, time_beside_loop, time_concurrently)] for _ in range(3)
        ]
        idle, *loaded = map(median, zip(*rounds, strict=True))
        print_row(name, f"{idle:.1f}", *(f"{t:.1f} ({t / idle:.2f}×)" for t in loaded))


def time_other_inputs(data: Path, inputs: Path) -> None:
    print_header("`train.py` on", "Seconds", "Peak MB")
    one = ("--data-dir", inputs / "cached", "--epochs", 1)
    weights = shutil.copy(WEIGHTS, inputs)  # --test-only writes its report beside them
    cases: dict[str, tuple[object, ...]] = {
        "the sample, whole run": ("sample",),
        "CIFAR-10 once downloaded and cached, one epoch": ("cifar10", *one),
        "an .npz of 500,000 images, one epoch": (inputs / "tenfold.npz", *one),
        "a directory of 60,000 small JPEGs, one epoch": (inputs / "small", *one),
        "the same directory again": (inputs / "small", *one),
        "a directory of 200 photos of 12 MP, whole run": (inputs / "photos",),
        "10,000 images, `--test-only`": (data, "--test-only", "--weights", weights),
    }
    for name, arguments in cases.items():
        run = time_process(TRAIN, *CPU, "--data", *arguments)
        print_row(name, f"{run.seconds:.1f}", f"{run.megabytes:.0f}")


def main() -> None:
    def resolve_path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=resolve_path, help="CIFAR-10 as an .npz file")
    parser.add_argument(
        "--only", choices=("training", "inputs"), help="just the training tables, or just the rest"
    )
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="which of our runs to time"
    )
    parser.add_argument(
        "--no-rivals", dest="rivals", action="store_false", help="skip torch.compile and the AVX2 runs"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for the Training tables")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--beside", type=resolve_path, help="another checkout, to time in the same run")
    parser.add_argument("--plot", type=resolve_path, help="draw accuracy against time to this file")
    parser.add_argument(
        "--keep", type=resolve_path, help="keep our runs' weights and reports in this directory"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = options.keep or Path(scratch)
        if options.only != "inputs":
            time_training(options)
        if options.only != "training":
            time_process(BENCHMARK_DIRECTORY / "inputs.py", options.data, scratch)
            time_prediction(Path(scratch), options.beside)
            time_under_load(options.data, Path(scratch))
            time_other_inputs(options.data, Path(scratch))
        if options.only != "inputs" and options.device == "cpu" and options.rivals and has_avx512():
            print("\nHeld to AVX2, as most laptops are:")
            os.environ.update(AVX2)
            options.jobs = [name for name in options.jobs if name in QUICK]
            options.plot, options.rivals, options.keep = None, False, options.keep / "avx2"
            time_training(options)


if __name__ == "__main__":
    main()

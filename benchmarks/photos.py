"""Small sets of real photos: each network beside fastai, and the waits at each size."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
from measure import (
    BENCHMARK_DIRECTORY,
    PREDICT,
    TRAIN,
    format_accuracies,
    print_header,
    print_row,
    time_process,
)
from PIL import Image

RUNS = {
    "lenet": "",
    "deep": "--model deep --init pretrained",
    "transfer": "--model transfer",
    "finetune": "--model transfer --finetune",
    "best": "--model transfer --recipe best",
}
FASTAI_BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
FASTAI_SETTINGS = {"clothes": "16,0.03,100", "signs": "16,0.01,3"}  # chosen on held-out training images
GREY = "from torch import nn\nnet = nn.Sequential(nn.Conv2d(1, 16, 5), nn.MaxPool2d(2), nn.ReLU(), {})"
GREY_LAYERS = "nn.Conv2d(16, 32, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)"
FROM_PYTHON = """
import lenet, pathlib, sys
lenet.load(sys.argv[1], model=sys.argv[2]).predict(sorted(pathlib.Path(sys.argv[3]).glob("*/*")))
"""
FIT = """
import lenet, sys
from lenet.networks.factory import find_factory
net = find_factory(sys.argv[2], download=True).build_network(10)
lenet.fit(net, lenet.load_data(sys.argv[1]), size=sys.argv[3])
"""


def link_subset(source: Path, target: Path) -> Path:
    """Of each class in `train`, beside all of `validation`."""
    for directory in (source / "train").iterdir():
        (target / "train" / directory.name).mkdir(parents=True)
        for path in sorted(directory.iterdir())[:30]:
            (target / "train" / directory.name / path.name).symlink_to(path.resolve())
    (target / "validation").symlink_to((source / "validation").resolve())
    return target


def run_training(options: str, directory: Path, seed: int) -> tuple[float, float]:
    """Return the accuracy and the seconds."""
    run = time_process(TRAIN, "--data", directory, "--seed", seed, *options.split())
    return run.report["accuracy"], run.seconds


def run_fastai(python: Path, epochs: int, directory: Path, seed: int) -> tuple[float, float]:
    settings = f"{epochs},{FASTAI_SETTINGS[directory.name]}"
    script = BENCHMARK_DIRECTORY / "fastai_train.py"
    run = time_process(script, directory, FASTAI_BACKBONE, settings, seed, python=python)
    return float(run.output.split()[-1]), run.seconds


def compare_accuracies(sets: list[Path], jobs: list[str], fastai: Path | None) -> None:
    runners = {f"`train.py {RUNS[job]}".strip() + "`": partial(run_training, RUNS[job]) for job in jobs}
    if fastai:
        runners |= {f"fastai, {epochs} epochs": partial(run_fastai, fastai, epochs) for epochs in (5, 20)}
    print_header("Run", *(cell for directory in sets for cell in (directory.name, "Seconds")))
    for name, runner in runners.items():
        cells = []
        for directory in sets:
            accuracies, seconds = zip(*(runner(directory, seed) for seed in range(3)), strict=True)
            cells += [format_accuracies(list(accuracies)), f"{fmean(seconds):.1f}"]
        print_row(name, *cells)


def time_input_sizes(directory: Path, scratch: Path) -> None:
    (scratch / "grey.py").write_text(GREY.format(GREY_LAYERS))
    (scratch / "wide.py").write_text(
        (BENCHMARK_DIRECTORY / "classic_model.py").read_text().replace("* 25", "* 169")
    )
    print_header("Seconds", "`train.py`", "`lenet.fit`", "`predict.py`", "`.predict`", "with `.onnx`")
    weights, onnx, images = scratch / "w.pth", scratch / "w.onnx", directory / "validation"
    for size, model in ((28, scratch / "grey.py"), (64, scratch / "wide.py"), (224, "transfer")):
        runs = [time_process(TRAIN, "--data", directory, "--model", model, "--size", size, "--out", weights)]
        time_process(PREDICT, "--weights", weights, "--model", model, "--export", onnx)
        runs += [time_process("-c", FIT, directory, model, size)]
        runs += [time_process(PREDICT, images, "--weights", weights, "--model", model)]
        runs += [
            time_process("-c", FROM_PYTHON, weights, model, images),
            time_process(PREDICT, images, "--weights", onnx),
        ]
        print_row(f"{size} pixels", *(f"{run.seconds:.1f}" for run in runs))


def time_large_sets(source: Path, scratch: Path) -> None:
    """Each photo is a crop of one of the source's, at 400×320."""
    print_header("`--model transfer` on", "Seconds", "Peak MB")
    paths, generator, file_count = sorted(source.glob("*/*/*")), np.random.default_rng(0), 0
    for count in (5000, 25_000):
        for number in range(file_count, count):
            with Image.open(path := paths[number % len(paths)]) as image:
                box = np.array([0, 0, *image.size]) + generator.integers(0, 12, 4) * [1, 1, -1, -1]
                (scratch / path.parent.name).mkdir(parents=True, exist_ok=True)
                image.resize((400, 320), box=tuple(box)).save(scratch / path.parent.name / f"{number}.jpg")
        file_count = count
        run = time_process(TRAIN, "--data", scratch, "--model", "transfer")
        print_row(f"{count:,} photos", f"{run.seconds:.0f}", f"{run.megabytes:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sets", type=Path, nargs="+", help="directories of ten classes, with train and validation"
    )
    parser.add_argument("--fastai", type=Path, help="a Python that has fastai and timm")
    parser.add_argument("--jobs", nargs="+", choices=RUNS, help="only these rows of the first table")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sets = [link_subset(source, Path(scratch, source.name)) for source in options.sets]
        compare_accuracies(sets, options.jobs or list(RUNS), options.fastai)
        if options.jobs:
            return
        time_input_sizes(sets[0], Path(scratch))
        time_large_sets(options.sets[0], Path(scratch, "many"))


if __name__ == "__main__":
    main()

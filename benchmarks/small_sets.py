"""Accuracy and calibration with few images, and with rare classes. Each figure is a mean over seeds."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
from measure import TRAIN, format_accuracies, print_header, print_row, time_process


def write_subset(source: Path, counts: dict[int, int], seed: int, target: Path) -> Path:
    """This many training images of each of these classes, and all their test images."""
    data, generator = dict(np.load(source)), np.random.default_rng(100 + seed)
    rows = [
        generator.permutation(np.flatnonzero(data["y_train"] == label))[:n] for label, n in counts.items()
    ]
    train, test = np.concatenate(rows), np.isin(data["y_test"], [*counts])
    x_train, y_train, x_test, y_test = (data[f"{a}_{part}"] for part in ("train", "test") for a in "xy")
    np.savez(target, x_train=x_train[train], y_train=y_train[train], x_test=x_test[test], y_test=y_test[test])
    return target


def write_mistyped(source: Path, target: Path) -> Path:
    data = dict(np.load(source))
    data["y_train"][0] = 10
    np.savez(target, **data)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path, help="an .npz file")
    parser.add_argument("fashion", type=Path, help="an .npz file, such as data/fashion-mnist.cache.npz")
    options = parser.parse_args()

    def print_result(name: str, sets: list[Path], *arguments: str) -> None:
        runs = [
            time_process(TRAIN, "--data", data, "--seed", seed, *arguments) for seed, data in enumerate(sets)
        ]
        error = fmean(run.report["calibration_error"] for run in runs)
        accuracy = format_accuracies([run.report["accuracy"] for run in runs])
        print_row(name, accuracy, f"{error:.3f}")

    print_header("Training images", "Accuracy (each seed)", "Calibration error")
    with tempfile.TemporaryDirectory() as scratch:
        cases = {
            "CIFAR-10, 30 a class": (options.cifar10, dict.fromkeys(range(10), 30), ()),
            "Fashion-MNIST, 30 a class": (options.fashion, dict.fromkeys(range(10), 30), ()),
            "20 deer and 20 ships": (options.cifar10, {4: 20, 8: 20}, ()),
            "2,000 deer and 20 ships": (options.cifar10, {4: 2000, 8: 20}, ()),
            "the same, `--no-balance`": (options.cifar10, {4: 2000, 8: 20}, ("--no-balance",)),
            "CIFAR-10, 500 a class": (options.cifar10, dict.fromkeys(range(10), 500), ()),
        }
        for name, (source, counts, arguments) in cases.items():
            sets = [write_subset(source, counts, seed, Path(scratch, f"{seed}.npz")) for seed in range(3)]
            print_result(name, sets, *arguments)
        print_result(
            "the same, with one label mistyped", [write_mistyped(path, path) for path in sets], "--no-balance"
        )


if __name__ == "__main__":
    main()

"""Turn off one trick of the default recipe at a time, and then each rule that fits it to the data.

Every score is of held-out training images, so the test set has no say in what stays.
"""

import argparse
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from measure import BENCHMARK_DIRECTORY, format_accuracies, print_header, print_row

sys.path.insert(0, str(BENCHMARK_DIRECTORY.parent))

import lenet
from lenet.cli.startup import configure_process

ALL, FEW, SOME = (dict.fromkeys(range(10), count) for count in (4000, 30, 200))
RARE = {1: 3000, 7: 20}
RULE_SEED_COUNT = 3  # a small subset varies more than the whole set
TRICKS: dict[str, dict[str, Any]] = {
    "nothing": {},
    "batch norm": {"batch_norm": False},
    "the schedule": {"schedule": "constant"},
    "whitening": {"whiten": False},
    "shifts": {"shift": 0},
    "flips": {"flip": False},
    "label smoothing": {"label_smoothing": 0},
    "weight decay": {"weight_decay": 0},
    "early freezing": {"freeze_after": 1},
}
RESNET_RUNS = [  # the recipe, widths and epochs
    ("fast", (48, 96, 192), 9),
    ("best", (48, 96, 192), 24),
    ("best", (64, 128, 256), 14),
    ("best", (48, 96, 192), 48),
]
RULES: list[tuple[str, dict[int, int], dict[str, Any], dict[str, dict[str, Any]]]] = [
    # The case, its images and its options; and for each rule, the settings that undo it.
    ("30 a class", FEW, {}, {"more epochs": {"epochs": 11}, "larger shifts": {"shift": 1}}),
    ("30 a class", FEW, {}, {"smaller batches": {"batch_size": 384}, "a lower rate": {"lr": 0.03}}),
    ("200 a class", SOME, {}, {"stronger decay": {"weight_decay": 0.25}}),
    ("3,000 against 20", RARE, {"balance": True}, {"no smoothing": {"label_smoothing": 0.1}}),
    ("3,000 against 20", RARE, {"balance": True}, {"calibration images join in": {"calibrate_after": 1}}),
    ("two epochs", ALL, {"epochs": 2}, {"sprint": {"batch_size": 384, "betas": (0.8, 0.95)}}),
    ("30 a class, from weights", FEW, {"init": "pretrained"}, {"a lower rate": {"lr": 0.0087}}),
]


def score_settings(
    data: lenet.Dataset,
    counts: dict[int, int],
    seed_count: int,
    network: Callable = lenet.LeNet,
    **options: Any,
) -> str:
    """Return the accuracy on the last 1,000 training images of each class."""
    import torch

    scores = []
    for seed in range(seed_count):
        rows = {label: np.flatnonzero(data.train.labels == label) for label in counts}
        generator = np.random.default_rng(seed)
        train = data.train[
            np.concatenate([generator.permutation(rows[c][:-1000])[:n] for c, n in counts.items()])
        ]
        holdout = data.train[np.concatenate([rows[label][-1000:] for label in counts])]
        names = data.classes if len(counts) == 10 else None
        part = lenet.Dataset.from_arrays(train.pixels, train.labels, holdout.pixels, holdout.labels, names)
        torch.manual_seed(seed)
        if counts is not ALL:  # the subsets stand for a user's own images
            part = replace(part, safe_augmentations=())
        trained = lenet.fit(network(len(counts)), part, seed=seed, **options)
        scores.append(trained.evaluate(part)["accuracy"])
    return format_accuracies(scores)


def print_resnet_curve(data: lenet.Dataset, seed_count: int) -> None:
    print_header("Recipe", "Widths", "Epochs", "Held-out accuracy", "Minutes")
    for recipe, channels, epochs in RESNET_RUNS:
        network = partial(lenet.ResNet, channels=channels)
        started = time.perf_counter()
        accuracy = score_settings(data, ALL, seed_count, network, recipe=recipe, epochs=epochs)
        minutes = (time.perf_counter() - started) / 60 / seed_count
        print_row(recipe, ", ".join(map(str, channels)), epochs, accuracy, f"{minutes:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10 as an .npz file")
    parser.add_argument("--seeds", type=int, default=1, help="for the first table")
    parser.add_argument("--resnet", action="store_true", help="score longer and wider resnet runs instead")
    options = parser.parse_args()
    configure_process()
    logging.getLogger("lenet").setLevel(logging.ERROR)
    data = lenet.load_data(options.data)
    if options.resnet:
        return print_resnet_curve(data, options.seeds)
    print_header("Turned off", "Held-out accuracy (each seed)")
    for trick, change in TRICKS.items():
        print_row(trick, score_settings(data, ALL, options.seeds, **change))
    print_header("Case", "Rule", "With it", "Without it")
    baselines: dict[str, str] = {}
    for case, counts, overrides, rules in RULES:
        baselines[case] = baselines.get(case) or score_settings(data, counts, RULE_SEED_COUNT, **overrides)
        for rule, change in rules.items():
            print_row(
                case,
                rule,
                baselines[case],
                score_settings(data, counts, RULE_SEED_COUNT, **overrides, **change),
            )


if __name__ == "__main__":
    main()

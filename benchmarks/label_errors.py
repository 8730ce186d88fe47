"""--model transfer on planted label errors and on photos from another domain: label_errors.py DIRECTORY...

Each DIRECTORY has ten classes in `train` and `validation`, and is the other directories' other domain.
"""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from measure import BENCHMARK_DIRECTORY, print_header, print_row
from photos import link_subset

sys.path.insert(0, str(BENCHMARK_DIRECTORY.parent))

import lenet


def plant_errors(data: lenet.Dataset, seed: int) -> tuple[lenet.Dataset, set[str]]:
    """Give 5% of the training images another label. Also return their paths."""
    generator = np.random.default_rng(seed)
    labels = data.train.labels.copy()
    indices = generator.permutation(len(labels))[: len(labels) // 20]
    labels[indices] = (labels[indices] + generator.integers(1, 10, len(indices))) % 10
    return replace(data, train=replace(data.train, labels=labels)), set(data.train.sources[indices])


def fit_transfer(data: lenet.Dataset, seed: int, finetune: bool = False) -> lenet.Classifier:
    torch.manual_seed(seed)
    return lenet.fit(lenet.Transfer(10), data, seed=seed, finetune=finetune)


def format_flagged_rates(classifier: lenet.Classifier, *groups: list) -> list[str]:
    """Return the percentage of each group of paths that is out of distribution."""
    return [f"{np.mean(classifier.is_out_of_distribution(paths)):.1%}" for paths in groups]


def main(*sources: str) -> None:
    logging.getLogger("lenet").setLevel(logging.ERROR)
    print_header(
        "Set",
        "Suspects, clean",
        "Suspects, with errors",
        "Errors found",
        "Test images flagged",
        "Other domain flagged",
        "Both, after `--finetune`",
    )
    with tempfile.TemporaryDirectory() as scratch:
        sets = [
            lenet.load_data(link_subset(Path(source), Path(scratch, str(i))), scratch)
            for i, source in enumerate(sources)
        ]
        for source, data in zip(sources, sets, strict=True):
            clean = fit_transfer(data, 0)
            test_paths = data.test.sources.tolist()
            others = [path for other in sets if other is not data for path in other.test.sources]
            lengths = []
            recalls = []
            for seed in range(3):
                noisy, planted = plant_errors(data, seed)
                suspects = {row["image"] for row in fit_transfer(noisy, seed).result.suspected_labels or ()}
                lengths.append(str(len(suspects)))
                recalls.append(f"{len(suspects & planted)}/{len(planted)}")
            finetuned = fit_transfer(data, 0, finetune=True)
            print_row(
                Path(source).name,
                len(clean.result.suspected_labels or ()),
                ", ".join(lengths),
                ", ".join(recalls),
                *format_flagged_rates(clean, test_paths, others),
                ", ".join(format_flagged_rates(finetuned, test_paths, others)),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

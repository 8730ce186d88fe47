"""Seconds an epoch for single edits, in train.py's loop and in a plain one: edits.py FILE.npz"""

import logging
import sys
import time
from typing import Any

import torch
from measure import BENCHMARK_DIRECTORY, print_header, print_row
from torch import Tensor, nn

sys.path.insert(0, str(BENCHMARK_DIRECTORY.parent))

import lenet
import train
from lenet.cli.startup import configure_process
from lenet.training.recipes import FAST

IMAGE_COUNT = 10_000
EDITS = ("none", "AvgPool", "PReLU", "LayerNorm", "skip layer", "NAdam")


class SkipLayer(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x).relu()


def build_network(edit: str) -> nn.Module:
    pool = nn.AvgPool2d if edit == "AvgPool" else nn.MaxPool2d
    activation = nn.PReLU if edit == "PReLU" else nn.ReLU
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 5), pool(2), activation()]
    layers += [nn.LayerNorm([16, 14, 14])] if edit == "LayerNorm" else []
    layers += [nn.Conv2d(16, 32, 5), pool(2), activation()]
    layers += [SkipLayer(32, 32, 3, padding=1)] if edit == "skip layer" else []
    layers += [nn.Flatten(), nn.Linear(800, 120), activation(), nn.Linear(120, 84), activation()]
    return nn.Sequential(*layers, nn.Linear(84, 10))


def time_plain_epoch(net: nn.Module, optimizer: torch.optim.Optimizer, data: lenet.Dataset) -> float:
    """The inputs are already normalized, and there is no augmentation or evaluation."""
    inputs = (torch.tensor(data.train.pixels).permute(0, 3, 1, 2) / 127.5 - 1).contiguous()
    labels = torch.tensor(data.train.labels)
    start_time = time.perf_counter()
    for indices in torch.randperm(len(labels)).split(FAST.batch_size):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(inputs[indices]), labels[indices]).backward()
        optimizer.step()
    return time.perf_counter() - start_time


def main(path: str) -> None:
    configure_process()
    logging.getLogger("lenet").setLevel(logging.ERROR)
    images = lenet.load_data(path).train[:IMAGE_COUNT]
    data = lenet.Dataset.from_arrays(images.pixels, images.labels, images.pixels[:500], images.labels[:500])
    print_header("Edit", "`train.py`", "Plain loop")
    for edit in EDITS:
        optimizer_class: Any = torch.optim.NAdam if edit == "NAdam" else torch.optim.Adam
        if edit == "NAdam":
            train.make_optimizer = lambda net, recipe: torch.optim.NAdam(net.parameters())
        history = train.fit(
            build_network(edit), data, epochs=3, batch_size=FAST.batch_size, device="cpu"
        ).history
        net = build_network(edit)
        plain_seconds = time_plain_epoch(net, optimizer_class(net.parameters()), data)
        print_row(edit, f"{sum(row['seconds'] for row in history) / 3:.2f}", f"{plain_seconds:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

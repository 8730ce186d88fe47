"""A tuned torch.compile loop, as a rival for the time per epoch: compiled_train.py FILE.npz

The data is one tensor, the layout channels-last and Adam fused. It has our batch size and number type, and no
augmentation or batch norm to pay for. Like the other scripts, it scores the test set after each epoch.
It has our glibc setting too. It needs a C++ compiler.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent.parent))

from lenet.cli.startup import configure_allocator
from lenet.data.arrays import KEYS
from lenet.images.preprocessing import Preprocessing, convert_to_float
from lenet.training.devices import has_fast_bfloat16
from lenet.training.recipes import FAST
from model import LeNet


def main(path: str) -> None:
    configure_allocator()
    with np.load(path) as file:
        pixels, labels, test_pixels, test_labels = (torch.from_numpy(file[key]) for key in KEYS)
    net = LeNet().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    bfloat16 = has_fast_bfloat16(pixels.device)

    @torch.compile
    def compute_loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=bfloat16):
            return torch.nn.functional.cross_entropy(net(convert_to_float(x) * 2 - 1), y)

    @torch.compile
    def predict_labels(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=bfloat16):
            return net(convert_to_float(x) * 2 - 1).argmax(1)

    for epoch in range(1, 4):
        started = time.perf_counter()
        for indices in torch.randperm(len(labels)).split(FAST.batch_size)[
            :-1
        ]:  # one shape, so one compilation
            optimizer.zero_grad()
            compute_loss(pixels.index_select(0, indices), labels[indices]).backward()
            optimizer.step()
        with torch.no_grad():
            is_correct = (
                torch.cat([predict_labels(x) for x in test_pixels.split(Preprocessing().batch_size)])
                == test_labels
            )
        print(epoch, is_correct.float().mean().item(), time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])

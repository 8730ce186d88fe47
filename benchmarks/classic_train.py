"""The classic training script, the baseline of every speed ratio: classic_train.py FILE.npz [SEED [DEVICE]]

It follows torchvision's CIFAR10 data set step for step, but takes its arrays from an .npz file.
"""

import sys
import time

import numpy as np
import torch
from classic_model import LeNet
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class Images(Dataset):
    def __init__(self, pixels: np.ndarray, labels: np.ndarray) -> None:
        self.pixels, self.labels = pixels, labels.tolist()
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def main(path: str, seed: str = "0", device: str = "cpu") -> None:
    torch.manual_seed(int(seed))
    with np.load(path) as file:
        loader = DataLoader(Images(file["x_train"], file["y_train"]), batch_size=36, shuffle=True)
        test_inputs, test_labels = next(iter(DataLoader(Images(file["x_test"], file["y_test"]), 10_000)))
    net = LeNet().to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.001)
    for epoch in range(1, 6):
        started = time.perf_counter()
        for inputs, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(inputs.to(device)), labels.to(device)).backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = (net(test_inputs.to(device)).argmax(1).cpu() == test_labels).float().mean().item()
        print(epoch, accuracy, time.perf_counter() - started)
    torch.save(net.state_dict(), "Lenet.pth")


if __name__ == "__main__":
    main(*sys.argv[1:])

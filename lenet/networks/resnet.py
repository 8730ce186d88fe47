"""A residual network with its own batch norms. Use it with --model resnet."""

from itertools import pairwise
from typing import ClassVar

from torch import Tensor, nn
from torch.nn.functional import gelu

COMMON = {
    "lr": 0.01,
    "limit_lr": False,  # its batch norms keep that rate stable at larger widths too
    "batch_size": 200,
    "betas": (0.9, 0.99),
    "warmup": 0.15,
    "label_smoothing": 0.2,
    "first_layer_every": 1,
    "freeze_module": "stages.0",
    "freeze_after": 0.6,
}
FAST = {"epochs": 9, "weight_decay": 0.2, "shift": 2, "downscale_until": 0.55}
BEST = {"epochs": 26, "weight_decay": 0.15, "shift": 3, "downscale_until": 0.5, "channels": (64, 128, 256)}


class ResidualBlock(nn.Module):
    """It adds to its input, so it only has to learn a correction, and gradients can bypass it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, kernel_size=3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        nn.init.dirac_(self.conv.weight)  # the identity, so features pass through from the first step

    def forward(self, x: Tensor) -> Tensor:
        return x + gelu(self.norm(self.conv(x)))


class Stage(nn.Module):
    """It widens the channels, and halves the height and width."""

    def __init__(self, in_channels: int, out_channels: int, is_first: bool = False) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size=3, padding=0 if is_first else 1, bias=False
        )
        self.pool = nn.MaxPool2d(2)
        self.norm = nn.BatchNorm2d(out_channels)
        self.block = ResidualBlock(out_channels)
        if not is_first:
            nn.init.dirac_(self.conv.weight[:in_channels])

    def forward(self, x: Tensor) -> Tensor:
        return self.block(gelu(self.norm(self.pool(self.conv(x)))))


class ResNet(nn.Module):
    """`channels` gives each stage's width. The global pool accepts any image size from 14 pixels."""

    defaults: ClassVar = {"fast": COMMON | FAST, "best": COMMON | BEST}

    def __init__(self, num_classes: int = 10, channels: tuple[int, ...] = (48, 96, 192)) -> None:
        super().__init__()
        later_stages = (Stage(a, b) for a, b in pairwise(channels))
        self.stages = nn.Sequential(Stage(3, channels[0], is_first=True), *later_stages)
        self.fc = nn.Linear(channels[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stages(x)  # N×3×32×32 -> N×48×15×15 -> N×96×7×7 -> N×192×3×3
        x = x.amax(dim=(2, 3))  # N×192
        return self.fc(x) / 4  # N×10; smaller logits keep a high learning rate stable

"""More accurate than LeNet in the same time: more convolutions, and smaller ones.

Use it with --model deep.
"""

from itertools import pairwise
from typing import ClassVar

from torch import Tensor, nn, relu
from torch.nn.functional import gelu, linear

COMMON = {"label_smoothing": 0.2, "warmup": 0.1, "limit_lr": False}  # larger widths keep the rate
FAST = {"epochs": 5, "lr": 0.015, "batch_size": 192, "weight_decay": 0.3, "freeze_after": 0.25}
BEST = {
    "epochs": 28,
    "batch_size": 256,
    "weight_decay": 0.2,
    "freeze_after": 0.2,
    "shift": 3,
    "distort": 0.15,
}


class DenseConv2d(nn.Conv2d):
    """A kernel as large as its input is a linear layer, and runs three times as fast as one."""

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[2:] != self.kernel_size:
            return super().forward(x)
        return linear(x.movedim(1, 3).flatten(1), self.weight.movedim(1, 3).flatten(1), self.bias)[
            ..., None, None
        ]


class Deep(nn.Module):
    """`channels` gives each convolution's width. With more than four, the extra ones go in the middle."""

    # Its own defaults for the recipes. Any network may have this attribute.
    defaults: ClassVar = {"fast": COMMON | FAST, "best": COMMON | BEST | {"channels": (48, 96, 96, 192, 224)}}

    def __init__(self, num_classes: int = 10, channels: tuple[int, ...] = (32, 64, 96, 384)) -> None:
        super().__init__()
        first, *middle, third, fourth = channels
        # A stride halves the image without computing values that a pool would discard.
        self.conv1 = nn.Conv2d(3, first, kernel_size=4, stride=2)
        self.conv2 = nn.Conv2d(first, middle[0], kernel_size=2)
        self.pool2 = nn.MaxPool2d(2)
        self.extra = nn.ModuleList(nn.Conv2d(a, b, kernel_size=3, padding=1) for a, b in pairwise(middle))
        self.conv3 = nn.Conv2d(middle[-1], third, kernel_size=2)
        self.pool3 = nn.MaxPool2d(2)
        # Most of the weights are here, where each is used once an image, and so costs little time.
        self.conv4 = DenseConv2d(third, fourth, kernel_size=3)
        self.fc = nn.Linear(fourth, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.conv1(x))  # N×3×32×32 -> N×32×15×15
        x = gelu(self.pool2(self.conv2(x)))  # N×64×7×7; GELU is a smooth ReLU, slower but better
        for conv in self.extra:
            # A layer that adds to its input only has to learn a correction: a residual connection.
            x = x + gelu(conv(x)) if conv.in_channels == conv.out_channels else gelu(conv(x))
        x = gelu(self.pool3(self.conv3(x)))  # N×96×3×3
        x = gelu(self.conv4(x)).flatten(1)  # N×384
        return self.fc(x)  # N×10

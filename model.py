"""LeNet: two convolutions and three linear layers, for 32×32 colour images."""

from torch import Tensor, nn, relu


class LeNet(nn.Module):
    def __init__(self, num_classes: int = 10, channels: tuple[int, int] = (16, 32)) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, channels[0], kernel_size=5)
        self.pool1 = nn.MaxPool2d(2)
        self.conv2 = nn.Conv2d(channels[0], channels[1], kernel_size=5)
        self.pool2 = nn.MaxPool2d(2)
        self.fc1 = nn.Linear(channels[1] * 5 * 5, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        """Turn N×3×32×32 pixels in [-1, 1] into one score (a logit) per class."""
        # Pooling before ReLU gives the same values as after it, and leaves ReLU a quarter of the work.
        x = relu(self.pool1(self.conv1(x)))  # N×16×28×28, pooled to N×16×14×14
        x = relu(self.pool2(self.conv2(x)))  # N×32×10×10, pooled to N×32×5×5
        x = x.flatten(1)  # N×800
        x = relu(self.fc1(x))  # N×120
        x = relu(self.fc2(x))  # N×84
        return self.fc3(x)  # N×10

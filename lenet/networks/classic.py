"""The classic demo's LeNet, for weights that were trained before model.py was edited."""

from collections import OrderedDict

from torch import nn


def build_classic(num_classes: int = 10, channels: tuple[int, ...] = (16, 32)) -> nn.Module:
    first, second = channels
    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(3, first, 5),
        pool1=nn.MaxPool2d(2),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(first, second, 5),
        pool2=nn.MaxPool2d(2),
        relu2=nn.ReLU(),
        flatten=nn.Flatten(),
        fc1=nn.Linear(second * 25, 120),
        relu3=nn.ReLU(),
        fc2=nn.Linear(120, 84),
        relu4=nn.ReLU(),
        fc3=nn.Linear(84, num_classes),
    )
    return nn.Sequential(layers)

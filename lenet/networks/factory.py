"""What --model means: model.py, a built-in network, or one in another file."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from lenet import scripts
from lenet.errors import UserError
from lenet.networks.classic import build_classic
from lenet.networks.deep import Deep
from lenet.networks.introspection import silence_network
from lenet.networks.resnet import ResNet
from lenet.networks.source import CLASS_COUNT_PARAMETER, get_parameters, load_constructor
from lenet.networks.transfer import Transfer
from lenet.networks.validation import wrap_network_errors
from lenet.text import format_list

DEFAULT_MODEL = "model.py"
BUILTIN_MODELS: dict[str, Callable[..., nn.Module]] = {
    "deep": Deep,
    "resnet": ResNet,
    "classic": build_classic,
    "transfer": Transfer,
}


@dataclass(frozen=True)
class Origin:
    """How to rebuild a network. `NetworkFactory.build_network` stores this on it."""

    name: str
    arguments: dict[str, Any]
    constructor: Callable[..., nn.Module] | None = None  # if it takes `channels`


@dataclass(frozen=True)
class NetworkFactory:
    name: str  # without its directory, because it goes into files that people share
    constructor: Callable[..., nn.Module]

    @property
    def takes_channels(self) -> bool:
        """`channels=3` is a count of input channels, not the widths that --channels gives."""
        parameter = get_parameters(self.constructor).get("channels")
        return parameter is not None and not isinstance(parameter.default, int)

    def build_network(self, class_count: int, channels: tuple[int, ...] | None = None) -> nn.Module:
        parameters = get_parameters(self.constructor)
        arguments: dict[str, Any] = dict.fromkeys(
            filter(CLASS_COUNT_PARAMETER.fullmatch, parameters), class_count
        )
        if channels and not self.takes_channels:
            raise UserError(
                f"--channels or the recipe asks for the widths {list(channels)}, "
                f"but the constructor in {self.name} has no `channels` argument."
            )
        widths = {"channels": tuple(channels)} if channels else {}
        net: Any = None
        with wrap_network_errors(self.name):
            if not arguments and any(str(parameter).startswith("**") for parameter in parameters.values()):
                with suppress(TypeError):  # it may forward its keywords to a function that lacks this one
                    net = self.constructor(num_classes=class_count, **widths)
            if net is None:
                net = self.constructor(**arguments, **widths)
        if not isinstance(net, nn.Module):
            raise UserError(f"{self.name} gives a {type(net).__name__}, not a network. Return an nn.Module.")
        vars(net)["lenet_origin"] = Origin(
            self.name, arguments | widths, self.constructor if self.takes_channels else None
        )
        return net


def get_origin(net: nn.Module) -> Origin:
    """Only the class is known of a network that the caller built. Loading infers its widths from shapes."""
    if origin := getattr(net, "lenet_origin", None):
        return origin
    names = {
        "lenet.scripts.model": DEFAULT_MODEL,
        "model": DEFAULT_MODEL,
        Deep.__module__: "deep",
        ResNet.__module__: "resnet",
    }
    name = net.name if isinstance(net, Transfer) else names.get(type(net).__module__, type(net).__name__)
    return Origin(name, {}, type(net) if NetworkFactory(name, type(net)).takes_channels else None)


def adopt_widths(net: nn.Module, channels: tuple[int, ...] | None, class_count: int) -> nn.Module:
    """If `net` has its default widths, return a new network with `channels`. Otherwise return `net`."""

    def describe_structure(net: nn.Module) -> tuple:
        return repr(net), [parameter.requires_grad for parameter in net.parameters()]

    origin = get_origin(net)
    if channels and origin.constructor and "channels" not in origin.arguments:
        factory = NetworkFactory(origin.name, origin.constructor)
        with suppress(UserError), silence_network():
            resized = factory.build_network(class_count, channels)
            default = factory.build_network(class_count)
            if describe_structure(resized) != describe_structure(net) == describe_structure(default):
                return resized
    return net


def is_builtin_model(name: str | None) -> bool:
    return name in BUILTIN_MODELS or str(name).startswith("transfer:")


def find_factory(
    name: str | None = None, recipe: str = "fast", download: bool = False, size: int | None = None
) -> NetworkFactory:
    """Without `download`, a pretrained backbone has random weights, for a file's to replace."""
    if name and name.partition(":")[0] == "transfer":
        backbone = name.partition(":")[2] or (Transfer.BEST if recipe == "best" else Transfer.FAST)
        return NetworkFactory(
            f"transfer:{backbone}", partial(Transfer, body=backbone, pretrained=download, size=size)
        )
    if name in BUILTIN_MODELS:
        return NetworkFactory(name, BUILTIN_MODELS[name])
    parts = re.fullmatch(r"(.+\.py)(?::(\w+))?", name or str(scripts.SCRIPT_DIRECTORY / DEFAULT_MODEL))
    if not parts or not (path := Path(parts[1]).expanduser()).is_file():
        raise UserError(
            f"--model {name}: no such FILE.py[:NAME], and not one of {format_list(BUILTIN_MODELS)}."
        )
    with wrap_network_errors(str(path)):
        constructor = load_constructor(path, parts[2])
    return NetworkFactory(path.name + (f":{parts[2]}" if parts[2] else ""), constructor)

"""Finding a network's preprocessing: from the options, else its `reads` attribute, else by trial."""

from dataclasses import replace
from typing import Any

from torch import nn

from lenet.errors import UserError
from lenet.images.preprocessing import PARSERS, Preprocessing
from lenet.networks.introspection import make_probe_inputs
from lenet.networks.validation import run_forward
from lenet.parsing import parse_setting
from lenet.text import format_list

GRAYSCALE_SIZES = (32, 28)  # LeNet-5's, and MNIST's
COMMON_SIZES = (28, 32, 48, 64, 96, 128, 224, 227, 256, 299)


def collect_overrides(net: nn.Module, size: Any = None, scaling: Any = None) -> dict[str, Any]:
    """Return the fields of Preprocessing that the arguments or the network state."""
    declared = getattr(net, "reads", {})
    if not isinstance(declared, dict) or not declared.keys() <= PARSERS.keys():
        raise UserError(
            f"the network's `reads` is {declared!r}, not like {{'size': 64, 'scaling': 'imagenet'}}."
        )
    options = {key: value for key, value in {"size": size, "scaling": scaling}.items() if value is not None}
    return {key: parse_setting(key, value, PARSERS[key]) for key, value in (declared | options).items()}


def infer_preprocessing(net: nn.Module, name: str, overrides: dict[str, Any]) -> Preprocessing:
    """Raise the network's own error if no default input shape runs in it."""
    color = Preprocessing(**overrides)
    grayscale = [replace(color, channels=1, size=overrides.get("size", size)) for size in GRAYSCALE_SIZES]
    first = next((module for module in net.modules() if isinstance(module, nn.Conv2d)), None)
    candidates = [*grayscale, color] if getattr(first, "in_channels", 3) == 1 else [color, *grayscale]
    errors = []
    for preprocessing in candidates:
        if error := try_preprocessing(net, name, preprocessing):
            errors.append(error)
        elif len(preprocessing.scaling) > 2 * preprocessing.channels:
            raise UserError(f"{name} reads one channel, so its scaling needs one mean and one deviation.")
        else:
            return preprocessing
    sizes = [
        size
        for size in COMMON_SIZES
        if any(
            not try_preprocessing(net, name, replace(color, channels=count, size=size)) for count in (3, 1)
        )
    ]
    if sizes:
        errors[0].add_note(
            f"Images of {format_list(sizes)} pixels would fit. If that is meant, add --size {sizes[0]}."
        )
    elif isinstance(errors[0].__cause__, RuntimeError):
        errors[0].add_note("No common --size fits either. Only square inputs are supported.")
    raise errors[0]


def try_preprocessing(net: nn.Module, name: str, preprocessing: Preprocessing) -> UserError | None:
    try:
        run_forward(net, name, make_probe_inputs(preprocessing))
    except UserError as error:
        return error
    return None

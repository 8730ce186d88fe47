"""Running a copy of a network on fixed inputs: to find its layers, and to compare two networks."""

import copy
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lenet.images.preprocessing import Preprocessing

Layer = nn.Conv2d | nn.Linear


def copy_network(net: nn.Module) -> nn.Module:
    """Return a deep copy. weight_norm and pruning leave non-leaf tensors, which deepcopy refuses."""
    values = (value for module in net.modules() for value in vars(module).values())
    non_leaves = {
        id(value): value.detach() for value in values if isinstance(value, Tensor) and value.grad_fn
    }
    return copy.deepcopy(net, non_leaves)


@contextmanager
def silence_network() -> Iterator[None]:
    """Keep a trial pass from printing, warning, or advancing the random number generator."""
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        yield


@contextmanager
def preserve_modes(net: nn.Module) -> Iterator[None]:
    """Restore each module's train or eval mode at the end."""
    modes = {module: module.training for module in net.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def make_probe_inputs(preprocessing: Preprocessing) -> Tensor:
    return torch.from_numpy(preprocessing.make_probe_inputs())


def expand_binary_logits(logits: Tensor) -> Tensor:
    """One logit z is a binary classifier: softmax([0, z]) is [1 - sigmoid(z), sigmoid(z)]."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


@torch.no_grad()
def compute_logits(net: nn.Module, inputs: Tensor, training: bool = False) -> Tensor:
    """Return the logits less each row's mean, which softmax ignores."""
    with silence_network():
        net.train(training)
        logits = expand_binary_logits(net(inputs.clone()))
    return logits - logits.mean(dim=1, keepdim=True)


def is_close(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 * expected.abs().max() + 1e-6
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance)


def reproduces_logits(net: nn.Module, inputs: Tensor, expected: Tensor) -> bool:
    """An exception in the network counts as a difference."""
    try:
        return is_close(compute_logits(net, inputs), expected)
    except Exception:
        return False


def supports_channels_last(net: nn.Module, inputs: Tensor) -> bool:
    """In this memory format, pooling is several times faster, but `view` cannot flatten."""
    return reproduces_logits(net, inputs.to(memory_format=torch.channels_last), compute_logits(net, inputs))


@dataclass(frozen=True)
class ModuleCall:
    name: str
    module: Any
    input: Tensor
    output: Tensor


@dataclass(frozen=True)
class FunctionCall:
    name: str
    inputs: list[Tensor]
    keywords: dict[str, Any]
    output: Any = None  # None if the call raised


class Trace(TorchFunctionMode):
    """Records the torch functions that are called on tensors, and the module calls."""

    def __init__(self) -> None:
        super().__init__()
        self.functions: list[FunctionCall] = []
        self.modules: list[ModuleCall] = []

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        values = [*args[0], *args[1:]] if args and isinstance(args[0], list | tuple) else args
        inputs = [value for value in (*values, *(kwargs or {}).values()) if isinstance(value, Tensor)]
        output = None
        try:
            output = func(*args, **(kwargs or {}))
            return output
        finally:
            if inputs and isinstance(output, Tensor | None):  # not a query such as x.shape
                self.functions.append(
                    FunctionCall(getattr(func, "__name__", "?").strip("_"), inputs, kwargs or {}, output)
                )

    @property
    def layers(self) -> list[ModuleCall]:
        return [call for call in self.modules if isinstance(call.module, Layer)]

    def run_network(self, net: nn.Module, inputs: Tensor) -> Any:
        names = {module: name for name, module in net.named_modules()}

        def record_call(module: nn.Module, arguments: tuple, output: Any) -> None:
            if arguments and isinstance(output, Tensor):
                self.modules.append(ModuleCall(names[module], module, arguments[0], output))

        with ExitStack() as stack, silence_network():
            for module in names:
                stack.enter_context(module.register_forward_hook(record_call))
            with self:
                return net(inputs)


@torch.no_grad()
def trace_network(net: nn.Module, inputs: Tensor, training: bool = False) -> Trace:
    trace = Trace()
    net.train(training)
    trace.run_network(net, inputs.clone())
    return trace


def find_first_convolution(trace: Trace) -> nn.Conv2d | None:
    """Return the first layer, if it is a convolution over an image's channels."""
    first = trace.layers[0].module if trace.layers else None
    return first if isinstance(first, nn.Conv2d) and first.weight.shape[1] in (1, 3) else None


def extract_feature_maps(net: nn.Module, inputs: np.ndarray) -> list[np.ndarray]:
    """For one image, return each convolution's output after its activation and pooling: C×H×W."""
    calls = trace_network(copy_network(net).cpu(), torch.from_numpy(inputs).contiguous()).functions
    maps: list[Tensor | None] = []
    for call in calls:
        if maps and call.inputs[0].ndim == 4 and call.inputs[0] is not calls[0].inputs[0]:
            maps[-1] = call.inputs[0]
        if call.name == "conv2d":
            maps.append(None)
    return [tensor[0].numpy(force=True) for tensor in maps if tensor is not None and tensor.shape[2] > 1]


@contextmanager
def record_features(net: nn.Module, layer_name: str | None = None) -> Iterator[list[Tensor]]:
    """Collect the inputs of a layer, by default the last linear one."""
    features: list[Tensor] = []
    linear_layers = [module for module in net.modules() if isinstance(module, nn.Linear)]
    layer = net.get_submodule(layer_name) if layer_name else linear_layers[-1]
    with layer.register_forward_pre_hook(lambda _, arguments: features.append(arguments[0]), prepend=True):
        yield features

"""Choosing the training aids for each layer, from a trace of the network."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lenet.networks.introspection import FunctionCall, ModuleCall, Trace, copy_network, trace_network
from lenet.serialization.folding import WHITENING_MATRIX
from lenet.training.recipes import Recipe

MAX_WHITENED_PATCH = 400  # values


@dataclass(frozen=True)
class Placement:
    """One hidden layer, and the aids that it gets."""

    layer: str
    reads_input: bool = False
    has_own_norm: bool = False
    pool: str | None = None  # a pooling module that alone takes the layer's output
    norm: bool = False
    whiten: bool = False
    standardize: bool = False


def find_placements(net: nn.Module, inputs: Tensor) -> list[Placement]:
    """Return the hidden layers that can absorb a batch norm, in both train and eval mode."""
    copy = copy_network(net)
    in_eval, in_train = (list_placements(trace_network(copy, inputs, training)) for training in (False, True))
    layers = {placement.layer for placement in in_eval}
    return [p if p in in_eval else replace(p, pool=None) for p in in_train if p.layer in layers]


def list_placements(trace: Trace) -> list[Placement]:
    consumers: dict[Tensor, list[FunctionCall]] = defaultdict(list)
    for function in trace.functions:
        for tensor in function.inputs:
            consumers[tensor].append(function)
    hidden_tensors: set[Tensor] = set()  # those that some layer depends on
    for function in reversed(trace.functions):
        if function.output in hidden_tensors or function.name in ("conv2d", "linear"):
            hidden_tensors.update(function.inputs)
    module_calls = defaultdict(list)
    for call in trace.modules:
        module_calls[call.module].append(call)
    pools = {
        calls[0].input: calls[0].name
        for module, calls in module_calls.items()
        if len(calls) == 1 and commutes_with_norm(module)
    }

    placements = []
    for call in trace.layers:
        if call.output in hidden_tensors and is_foldable(call) and len(consumers[call.module.weight]) == 1:
            reads_input = isinstance(call.module, nn.Conv2d) and call.input is trace.modules[-1].input
            pool = pools.get(call.output) if len(consumers[call.output]) == 1 else None
            placements.append(Placement(call.name, reads_input, is_normalized(call.output, consumers), pool))
    return placements


def is_foldable(call: ModuleCall) -> bool:
    layer = call.module
    has_plain_shape = call.output.ndim == (4 if isinstance(layer, nn.Conv2d) else 2)
    return (
        has_plain_shape
        and isinstance(layer.weight, nn.Parameter)
        and all(p.requires_grad for p in layer.parameters())
    )


def commutes_with_norm(module: nn.Module) -> bool:
    """A positive scale and a shift commute with max-pooling, and with unpadded average pooling."""
    if type(module) is nn.AvgPool2d:
        return module.padding == 0 and not module.divisor_override
    return type(module) is nn.MaxPool2d


def is_normalized(tensor: Tensor, consumers: dict[Tensor, list[FunctionCall]]) -> bool:
    """Return whether a norm follows `tensor` before the next layer or a merge with another branch."""
    for function in consumers[tensor]:
        if "norm" in function.name:
            return True
        is_elementwise = (
            len(function.inputs) == 1 and function.output is not None and function.output is not tensor
        )
        if is_elementwise and is_normalized(function.output, consumers):
            return True
    return False


def select_aids(net: nn.Module, placements: list[Placement], recipe: Recipe) -> list[Placement]:
    selected = []
    for placement in placements:
        layer: Any = net.get_submodule(placement.layer)
        # A norm's shift folds into the layer's bias, so it needs one.
        norm = recipe.batch_norm and not placement.has_own_norm and layer.bias is not None
        whiten = recipe.whiten and placement.reads_input and layer.weight[0].numel() <= MAX_WHITENED_PATCH
        selected.append(replace(placement, norm=norm, whiten=whiten))
    return selected


def select_stored_aids(net: nn.Module, placements: list[Placement], state: dict[str, Any]) -> list[Placement]:
    """Return the aids that a checkpoint's state_dict has, however they were chosen."""
    known = {placement.layer: placement for placement in placements}
    selected = []
    for name, _ in net.named_modules():
        norm = f"{name}.aid_norm.bias" in state
        whiten = f"{name}.{WHITENING_MATRIX}" in state
        standardize = f"{name}.aid_scaler.mean" in state
        if name in known or norm or whiten or standardize:
            selected.append(
                replace(known.get(name, Placement(name)), norm=norm, whiten=whiten, standardize=standardize)
            )
    return selected


def find_last_feature_map(trace: Trace) -> str | None:
    """Return the last module that is called once and gives N×C×H×W."""
    names = [call.name for call in trace.modules]
    calls = [call for call in trace.modules if call.output.ndim == 4 and not any(call.module.children())]
    return next((call.name for call in reversed(calls) if names.count(call.name) == 1), None)

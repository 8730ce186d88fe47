"""Training aids: modules and parametrizations that are added to the caller's network, and folded away after.

Each is a linear map next to a linear layer, so serialization/folding.py can multiply it into that layer.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from lenet.networks.introspection import compute_logits
from lenet.serialization.folding import fold_state_dict
from lenet.text import format_list
from lenet.training.placement import Placement


class Whitening(nn.Module):
    """Trains a convolution's filters in coordinates where the values of an input patch are uncorrelated.

    Neighbouring pixels are so correlated that plain gradients mostly follow brightness.
    Whitening gives edges and colours an equal share from the first step.
    """

    whitening: Tensor

    def __init__(self, layer: nn.Conv2d, inputs: Tensor) -> None:
        super().__init__()
        stride = max(3, inputs.shape[2] // 10)
        # The patches are N×values×positions.
        patches = nn.functional.unfold(inputs, layer.kernel_size, layer.dilation, stride=stride)
        patches = patches[:, : layer.weight[0].numel()].transpose(0, 1).flatten(1)
        variances, directions = torch.linalg.eigh(torch.atleast_2d(torch.cov(patches)).double())
        self.register_buffer("whitening", (directions * (variances + 0.02).rsqrt() @ directions.T).float())

    def forward(self, original: Tensor) -> Tensor:
        with torch.autocast(original.device.type, enabled=False):
            weight: Any = (original.flatten(1) @ self.whitening).view(original.shape)
        # `weight` is recomputed on each access, and would lose a hook.
        weight.register_hook = original.register_hook
        return weight


class PooledBatchNorm2d(nn.BatchNorm2d):
    """It belongs to a convolution, but runs after that layer's pool, on a quarter of the values."""

    pool_name = ""

    def extra_repr(self) -> str:
        return f"{self.num_features}, after={self.pool_name}"


class Standardization(nn.Module):
    """A frozen backbone's features have a large mean and a small variance, which slows training."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("deviation", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.deviation


class Contiguous(nn.Module):
    """Ends the channels_last memory format, for a network that flattens with `view`."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:  # batch norm's backward pass is ten times slower on mixed memory formats
            x.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        return x.contiguous()


def apply_to_output(aid: nn.Module, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return aid(output)


def apply_to_input(aid: nn.Module, _module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return aid(*inputs)


def keep_frozen_statistics(norm: nn.Module, _inputs: object) -> None:
    """In train mode a frozen norm would still update its statistics. Fine-tuning keeps them too."""
    norm.training = False


class TrainingAids:
    """The aids of one network. Each is a child of its layer, so `print(net)` shows it."""

    def __init__(self, net: nn.Module) -> None:
        self.net = net
        self.placements: list[Placement] = []
        self.layer_cleanups: dict[str, ExitStack] = {}
        self.cleanup = ExitStack()  # undoes every structural change
        for module in net.modules():
            parameters = list(module.parameters(recurse=False))
            if (
                getattr(module, "track_running_stats", False)
                and parameters
                and not any(p.requires_grad for p in parameters)
            ):
                self.cleanup.enter_context(module.register_forward_pre_hook(keep_frozen_statistics))

    def get_layer(self, placement: Placement) -> Any:
        return self.net.get_submodule(placement.layer)

    def list_norms(self) -> list[Any]:
        return [self.get_layer(placement).aid_norm for placement in self.placements if placement.norm]

    def add_aids(self, placement: Placement, inputs: Tensor) -> None:
        layer = self.get_layer(placement)
        self.placements.append(placement)
        cleanup = self.layer_cleanups[placement.layer] = self.cleanup.enter_context(ExitStack())
        if placement.whiten:
            cleanup.callback(remove_whitening, layer)
            parametrize.register_parametrization(
                layer, "weight", Whitening(layer, inputs).to(layer.weight.device)
            )
        if placement.norm:
            # Batch norm keeps the layer's output in a steady range, which allows a far higher learning rate.
            is_convolution = isinstance(layer, nn.Conv2d)
            norm: Any = (
                PooledBatchNorm2d if placement.pool else nn.BatchNorm2d if is_convolution else nn.BatchNorm1d
            )(len(layer.bias))
            norm.pool_name = placement.pool
            # A negative scale does not commute with max-pooling.
            norm.weight.requires_grad_(not is_convolution)
            layer.bias.requires_grad_(False)  # the norm cancels it
            cleanup.callback(layer.bias.requires_grad_, True)
            self.attach_module(cleanup, layer, "aid_norm", norm)
            target = self.net.get_submodule(placement.pool or placement.layer)
            cleanup.enter_context(target.register_forward_hook(partial(apply_to_output, norm), prepend=True))
        if placement.standardize:
            self.attach_module(cleanup, layer, "aid_scaler", Standardization(layer.in_features))
            cleanup.enter_context(layer.register_forward_pre_hook(partial(apply_to_input, layer.aid_scaler)))

    def attach_module(self, cleanup: ExitStack, parent: nn.Module, name: str, module: nn.Module) -> None:
        parent.add_module(name, module.to(next(self.net.parameters()).device))
        cleanup.callback(delattr, parent, name)

    def end_channels_last(self, module_name: str) -> None:
        module: Any = self.net.get_submodule(module_name)
        self.attach_module(self.cleanup, module, "aid_layout", Contiguous())
        hook = partial(apply_to_output, module.aid_layout)
        self.cleanup.enter_context(module.register_forward_hook(hook))

    @torch.no_grad()
    def initialize_as_identity(self, inputs: Tensor) -> None:
        """Make the aids change nothing at first, for a network that is already trained."""

        def invert_statistics(norm: Any, arguments: tuple[Tensor]) -> None:
            variance, mean = torch.var_mean(arguments[0].transpose(0, 1).flatten(1), dim=1, correction=0)
            norm.running_mean.copy_(mean)
            norm.running_var.copy_(variance)
            norm.weight.copy_((variance + norm.eps).sqrt())
            norm.bias.copy_(mean)

        for placement in (placement for placement in self.placements if placement.whiten):
            weight = self.get_layer(placement).parametrizations.weight
            weight.original.copy_(
                (weight.original.flatten(1) @ weight[0].whitening.inverse()).view_as(weight.original)
            )
        with ExitStack() as stack:
            for norm in self.list_norms():
                stack.enter_context(norm.register_forward_pre_hook(invert_statistics))
            if self.list_norms():
                compute_logits(self.net, inputs.contiguous())

    @torch.no_grad()
    def fit_standardization(self, features: Tensor) -> None:
        for layer in (self.get_layer(placement) for placement in self.placements if placement.standardize):
            scaler = layer.aid_scaler
            scaler.mean.copy_(features.mean(0))
            scaler.deviation.copy_((features - scaler.mean).square().mean().sqrt() + 1e-8)
            # This preserves the layer's predictions, and scales down the logits of very large features.
            gain = 1 / scaler.deviation.clamp(min=1)
            layer.bias.copy_(gain * (layer.bias + layer.weight @ scaler.mean))
            layer.weight *= gain * scaler.deviation

    def remove_untrained(self, trained: set[Tensor], original: nn.Module) -> None:
        """Give each layer that the optimizer leaves out its weights from `original`, and no aids."""
        for placement in list(self.placements):
            layer = self.get_layer(placement)
            weight = layer.parametrizations.weight.original if placement.whiten else layer.weight
            if weight not in trained or (placement.norm and layer.aid_norm.bias not in trained):
                self.placements.remove(placement)
                self.layer_cleanups[placement.layer].close()
                layer.load_state_dict(original.get_submodule(placement.layer).state_dict())
                if not weight.requires_grad:
                    layer.requires_grad_(False)

    def freeze_first_layer(self, is_frozen: bool, is_final: bool) -> None:
        """Its filters converge early, and the backward pass into it is a third of a step.

        Gradients are kept.
        """
        for placement in (placement for placement in self.placements if placement.reads_input):
            layer = self.get_layer(placement)
            weight = layer.parametrizations.weight.original if placement.whiten else layer.weight
            for parameter in (weight, layer.aid_norm.bias if placement.norm else layer.bias):
                if parameter is not None:
                    parameter.requires_grad_(not is_frozen)
            if placement.norm and is_final:
                layer.aid_norm.eval()  # its input distribution no longer changes

    def fold_aids(self) -> None:
        """Remove the aids, and leave the network computing the same function."""
        state = fold_state_dict(self.net.state_dict())
        self.cleanup.close()
        self.placements = []
        self.net.load_state_dict(state)

    def describe_aids(self, freezes: bool) -> list[str]:
        layers = {
            "batch norm": [p.layer for p in self.placements if p.norm],
            "whitening": [p.layer for p in self.placements if p.whiten],
            "early freezing": [p.layer for p in self.placements if p.reads_input and freezes],
            "standardized inputs": [p.layer for p in self.placements if p.standardize],
        }
        return [f"{aid} ({format_list(names)})" for aid, names in layers.items() if names]


def remove_whitening(layer: Any) -> None:
    """torch's remove_parametrizations would delete `weight` from a class that copies share."""
    weight = layer.parametrizations.weight.original
    bias = layer.bias
    layer.__class__ = parametrize.type_before_parametrizations(layer)
    del layer.parametrizations, layer.bias
    layer.register_parameter("weight", weight)  # in the original order
    layer.register_parameter("bias", bias)

"""Choosing the training device, and checking that it computes what the CPU does."""

import os
from contextlib import suppress

import torch
from torch import Tensor, nn

from lenet.devices import CPU, resolve_device
from lenet.errors import UserError, describe_error
from lenet.logs import logger
from lenet.networks.introspection import copy_network, silence_network, supports_channels_last
from lenet.training import distributed


def select_device(name: str, net: nn.Module, inputs: Tensor) -> torch.device:
    device = resolve_device(name)
    if distributed.get_world_size() > 1 and device.type == "mps":  # which torch.distributed cannot use
        device = CPU
    elif distributed.get_world_size() > 1 and device != CPU:  # each process takes the next GPU
        device = torch.device(device.type, (device.index or 0) + int(os.environ.get("LOCAL_RANK", 0)))
    own_error = "" if device == CPU else check_gradients(device, net, inputs)
    outcomes = distributed.gather_values((device.type, own_error and f"{device} {own_error}"))
    error = next((error for _, error in outcomes if error), "")
    if not error and len({device_type for device_type, _ in outcomes}) > 1:
        error = "not every process has a GPU"
    if error and name != "auto":
        raise UserError(f"--device {error}. Use --device cpu.")
    if error:
        try:  # every optimizer step makes this call, even for parameters on the CPU
            if device.type == "cuda":
                torch.accelerator.current_stream().is_capturing()
        except RuntimeError:
            raise UserError(f"{error}. To train on the CPU, hide it: set CUDA_VISIBLE_DEVICES=-1.") from None
        logger.warning(f"Training on the CPU, because {error}.")
    return CPU if error else device


def check_gradients(device: torch.device, net: nn.Module, inputs: Tensor) -> str:
    """Return the error, if any.

    An old GPU can fail at its first kernel, and an old macOS gives wrong gradients.
    """
    if device.type != "mps" and supports_channels_last(net, inputs):
        inputs = inputs.to(memory_format=torch.channels_last)
    expected = compute_gradients(net, inputs, CPU)
    try:
        actual = compute_gradients(net, inputs, device)
    except Exception as error:
        return f"failed a trial step ({describe_error(error)})"
    # GPUs round more coarsely, which moves a few ReLU inputs across zero. A real fault is far larger.
    tolerance = 1e-3 * max(gradient.norm() for gradient in expected)
    is_close = all(
        (a - b).norm() <= 0.2 * a.norm() + tolerance for a, b in zip(expected, actual, strict=True)
    )
    return "" if is_close else "gave wrong gradients in a trial step"


def compute_gradients(net: nn.Module, inputs: Tensor, device: torch.device) -> list[Tensor]:
    """In eval mode, because dropout would differ between devices."""
    net = copy_network(net).to(device).eval()
    for module in net.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass for these in eval mode
            module.train().dropout = 0
    net.zero_grad()
    with silence_network():
        logits = net(inputs.to(device, copy=True))
        nn.functional.cross_entropy(logits, torch.arange(len(logits), device=device) % 2).backward()
    return [parameter.grad.cpu() for parameter in net.parameters() if parameter.grad is not None]


def has_fast_bfloat16(device: torch.device) -> bool:
    """Without hardware support, bfloat16 is emulated, and slower than float32."""
    if device.type in ("cuda", "xpu"):
        with suppress(RuntimeError, AssertionError):
            return torch.get_device_module(device).is_bf16_supported(including_emulation=False)
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def supports_bfloat16(net: nn.Module, inputs: Tensor, device: torch.device) -> bool:
    try:
        with torch.autocast(device.type, torch.bfloat16):
            compute_gradients(net, inputs, device)
    except Exception:
        logger.info("An operation in this network fails in bfloat16, so it trains in float32, more slowly.")
        return False
    return True

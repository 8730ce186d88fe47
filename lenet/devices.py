"""What --device means."""

import shutil
import warnings

import torch

from lenet.errors import UserError
from lenet.logs import logger

CPU = torch.device("cpu")


def resolve_device(name: str) -> torch.device:
    """`name` is "auto" or a torch device. For "auto", log why a GPU that is present cannot be used."""
    if name == "cpu":
        return CPU
    with warnings.catch_warnings(record=True, action="always") as caught:  # as for an old driver
        if name == "auto":
            device = torch.accelerator.current_accelerator(check_available=True)
            device = device or (torch.device("mps") if torch.backends.mps.is_available() else None)
        else:
            device = torch.device(name)
            backend = torch.backends.mps if device.type == "mps" else torch.get_device_module(device)
            device = device if backend.is_available() else None
    if device:
        return device
    cause = " ".join(str(caught[0].message).split()).partition(" (Triggered")[0] if caught else ""
    if not torch.version.cuda and shutil.which("nvidia-smi"):
        cause = "this build of torch has no CUDA support. pytorch.org gives the command for one that has."
    if name != "auto":
        raise UserError(
            f"--device {name} is not available to this PyTorch here. Use --device cpu. {cause}".strip()
        )
    if cause:
        logger.warning(f"Using the CPU, because the GPU is unusable: {cause}")
    return CPU

"""Seeding a run, without changing the caller's random state."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch


def derive_seed(seed: int, epoch: int, stream: int) -> int:
    """Stream 0 orders and augments the images. Stream 1 + rank seeds that process's global generators."""
    return int(np.random.SeedSequence([seed, epoch]).generate_state(stream + 1)[stream])


def seed_generators(seed: int, device: torch.device) -> None:
    """Unlike torch.manual_seed, this leaves other devices alone."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def isolate_random_state(seed: int, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            module = torch.get_device_module(device)
            with suppress(RuntimeError, AttributeError):  # a backend without a generator
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
            stack.callback(setattr, torch.backends.cudnn, "deterministic", torch.backends.cudnn.deterministic)
            torch.backends.cudnn.deterministic = True
        seed_generators(seed, device)
        yield

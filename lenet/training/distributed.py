"""Data-parallel training: several processes under torchrun, otherwise just this one."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lenet.errors import UserError


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def get_rank() -> int:
    """Only rank 0 reads, prints and writes, so the machines need not share a disk."""
    return dist.get_rank() if get_world_size() > 1 else 0


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` once, and broadcast its result. If it raises, every rank stops."""
    if get_world_size() == 1:
        return function()
    results: list[Any] = []
    try:
        if get_rank() == 0:
            results.append(function())
    finally:
        message = [results]
        dist.broadcast_object_list(message)
    if not message[0]:
        raise UserError("rank 0 has stopped, and gives the reason.")
    return message[0][0]


def gather_values[T](value: T) -> list[T]:
    values: list[Any] = [value] * get_world_size()
    if get_world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Give every rank the values of rank 0."""
    for tensor in tensors if get_world_size() > 1 else ():
        dist.broadcast(tensor.detach(), 0)


def average_gradients(optimizer: Optimizer, device: torch.device) -> None:
    """Average over the ranks before each step. DistributedDataParallel would need a wrapper around `net`."""
    if get_world_size() == 1:
        return
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UserError("LBFGS computes gradients inside its step, so it cannot run under torchrun.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    group: Any = (
        dist.new_group(backend="nccl") if device.type == "cuda" and dist.is_nccl_available() else None
    )

    def reduce_gradients(optimizer: Optimizer, *_: object) -> None:
        # A branch may leave a trainable parameter without a gradient on only some ranks.
        parameters = [
            p
            for entry in optimizer.param_groups
            for p in entry["params"]
            if p.requires_grad or p.grad is not None
        ]
        flat = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters])
        dist.all_reduce(flat, group=group)
        flat /= get_world_size()
        for parameter, gradient in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient.view(parameter.shape))

    optimizer.register_step_pre_hook(reduce_gradients)


@contextmanager
def join_process_group() -> Iterator[None]:
    """Join the other processes, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "LOCAL_RANK" not in os.environ:
        yield
        return
    # The group's threads stop only once nothing refers to it. If they outlive Python, the process can abort,
    # and torchrun then kills rank 0 before it has saved. A later import of this module would refer to it.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("gloo", timeout=timedelta(hours=2))  # the others may wait for rank 0's download
    try:
        yield
    finally:
        dist.destroy_process_group()

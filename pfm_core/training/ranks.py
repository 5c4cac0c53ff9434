"""What the ranks of a process group tell each other, outside the steps."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def local_device() -> torch.device:
    if dist.get_backend() == "nccl":
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return torch.device("cpu")


def from_each(ours: T) -> list[T]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, ours)
    return everyone


def from_first(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 alone, so that all agree, whatever each would see of a folder."""
    result: list[Any] = [function() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]  # type: ignore[no-any-return]

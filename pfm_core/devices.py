"""Keep a device busy: copies that leave a GPU's queue of work running, and memory that a CPU need not ask for again."""

import ctypes
import platform

import torch
from torch import Tensor

_MALLOC_OPTIONS = {-1: 1 << 30, -2: 1 << 26, -3: 1 << 30}  # M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system, which makes every step fault in its activations anew."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


class Fetch:
    """A tensor on its way to the host. `result` waits for that tensor, but not for work queued after it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrival = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def result(self) -> list[float]:
        if self._arrival:
            self._arrival.synchronize()
        return self._copy.tolist()

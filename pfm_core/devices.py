"""Copies between the host and a GPU that leave the GPU's queue of work running."""

import torch
from torch import Tensor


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

"""Set a worker and its model up as an arrangement asks."""

import functools
import os
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from pfm_core.devices import keep_freed_memory
from pfm_core.errors import Mistake
from pfm_core.models.head import Head
from pfm_core.models.layers import Block
from pfm_core.objectives.objective import Objective
from pfm_core.training import ranks
from pfm_core.training.arrangement import Arrangement, Workload
from pfm_core.training.hardware import Hardware
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement


def arrange_here(objective: Objective[Any], schedule: Schedule, placement: Placement) -> Arrangement:
    """The arrangement for the smallest of the ranks' machines."""
    hardware = Hardware.without_gpus()
    if (device := ranks.local_device()).type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware = Hardware.with_gpus(1, gpu.name, gpu.total_memory, gpu.major + gpu.minor / 10)
    machines = ranks.from_each((hardware, int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    hardware, local = min(machines, key=lambda each: (each[0].gpu_memory, each[0].host_memory / each[1]))
    mean = objective.tokens_before(schedule.batch_size) / schedule.batch_size
    sizes = [(each.numel(), each.requires_grad) for each in objective.parameters()]
    trained = sum(size for size, is_trained in sizes if is_trained) / sum(size for size, _ in sizes)
    on_machines = (hardware, dist.get_world_size(), local)
    workload = Workload(objective.model.architecture, schedule, mean, objective.longest, *on_machines, trained)
    return workload.arrange(placement)


def accelerate(model: nn.Module, arrangement: Arrangement) -> Arrangement:
    """Returns the arrangement as it turned out: without a compiler, nothing is compiled."""
    if ranks.local_device().type == "cpu":
        keep_freed_memory()
    if arrangement.precision == "fp8":
        use_fp8(model)
    compiled = arrangement.compile and all(ranks.from_each(_can_compile()))
    for head in _all(model, Head) if compiled else ():
        head.kernel = torch.compile(head.kernel)
    for block in _all(model, Block):
        if compiled and arrangement.zero < 3:  # stage 3's hooks would break the graph into dozens
            block.forward = torch.compile(block.forward)  # the blocks share their code, so it is compiled once
        if arrangement.activation_checkpointing:
            # The check compares shapes, and ZeRO 3 empties a weight between its uses.
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, determinism_check="none")
    return replace(arrangement, compile=compiled)


def _all(model: nn.Module, kind: type[nn.Module]) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, kind)]


def use_fp8(model: nn.Module, emulate: bool = False) -> None:
    """The blocks' matrix products in 8 bits, scaled per tensor. The head stays in bf16."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise Mistake("precision: fp8 needs torchao. Install it with `pip install 'pfm[fp8]'`.") from None
    convert_to_float8_training(nn.ModuleList(_all(model, Block)), config=Float8LinearConfig(emulate=emulate))


def _can_compile() -> bool:
    try:
        torch.compile(lambda x: x + 1)(torch.zeros(2, device=ranks.local_device()))
    except torch._dynamo.exc.TorchDynamoException as error:
        print(f"Training goes on without torch.compile, which failed: {error}")
        return False
    return True

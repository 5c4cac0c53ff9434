"""The training loop."""

import math
import os
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pfm_core.errors import Failure
from pfm_core.models.architecture import Architecture
from pfm_core.models.folder import save_model
from pfm_core.objectives.objective import Objective
from pfm_core.training.checkpoints import Checkpoints
from pfm_core.training.metrics import MetricsLog
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement
from pfm_core.training.zero import Engine

OnStep = Callable[[dict[str, Any]], None]  # given each step's metrics, on rank 0


def train(
    objective: Objective[Any], schedule: Schedule, placement: Placement, folder: str, on_step: OnStep
) -> tuple[dict[str, str], dict[str, Any]]:
    """Train on from the latest checkpoint in `folder`, and write the model there. Every rank calls this.

    Returns, on rank 0, the digests of the model's files and the run's figures.
    """
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), local_device()
    example_tokens = objective.tokens_before(schedule.batch_size) / schedule.batch_size
    micro_batch = placement.micro_batch or _micro_batch(objective.model.architecture, example_tokens, device)
    micro_batches = math.ceil(schedule.batch_size / (ranks * micro_batch))
    zero = int(ranks > 1) if placement.zero is None else placement.zero
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    bf16 = placement.precision == "bf16" if placement.precision else has_bf16
    engine = Engine(objective.to(device), schedule, zero, bf16, micro_batches)

    def batches_at(step: int) -> list[Any]:
        """Our part of a step's examples. ZeRO needs as many micro-batches on every rank, empty or not."""
        ours = range((step - 1) * schedule.batch_size, step * schedule.batch_size)[rank::ranks]
        size = math.ceil(len(ours) / micro_batches)
        return [objective.prepare(ours[index * size : (index + 1) * size]) for index in range(micro_batches)]

    checkpoints = Checkpoints(f"{folder}/checkpoints", engine)
    resumed, seconds = checkpoints.restore([objective.prepare([])] * micro_batches)
    log = MetricsLog(f"{folder}/metrics.jsonl", resumed) if rank == 0 else None
    recent: deque[float] = deque(maxlen=max(1, min(schedule.steps // 20, 100)))
    saved_at = time.monotonic()
    started = saved_at - seconds

    for step in range(resumed + 1, schedule.steps + 1):
        rate = schedule.rate_at(step)
        share = _update(engine, objective, batches_at(step), rate)
        overdue = _is_due(placement.checkpoint_every, step, time.monotonic() - saved_at)
        loss, due = sum_over_ranks([share.item(), overdue])
        if not math.isfinite(loss):
            raise Failure(f"The loss is {loss} at step {step}. Lower the learning_rate, now {schedule.learning_rate}.")
        recent.append(loss)
        seconds = time.monotonic() - started
        if log:
            tokens = objective.tokens_before(step * schedule.batch_size)
            record = {"step": step, "tokens": tokens, "loss": loss, "learning_rate": rate, "seconds": seconds}
            if step % placement.log_every == 0 or step == schedule.steps:
                log.add(record)
            if due or step == schedule.steps:
                log.flush()
            on_step(record)
        if due and step < schedule.steps:
            checkpoints.save(step, seconds)
            saved_at = time.monotonic()

    checkpoints.wait()
    weights = {name.removeprefix("model."): weight for name, weight in engine.weights().items()}
    files = save_model(objective.model, weights, folder) if rank == 0 else {}
    dist.barrier()
    return files, {
        "parameters": sum(weight.numel() for weight in weights.values()),
        "steps": schedule.steps,
        "tokens": objective.tokens_before(schedule.steps * schedule.batch_size),
        "loss": statistics.fmean(recent),
        "train_seconds": seconds,
        "resumed_from_step": resumed,
        "workers": ranks,
        "zero": engine.zero,
        "device": device.type,
        "precision": "bf16" if bf16 else "fp32",
    }


def _update(engine: Engine, objective: Objective[Any], batches: list[Any], rate: float) -> Tensor:
    """One optimiser step, with each term of the loss divided by its count over all ranks."""
    ours: Counter[str] = Counter()
    for batch in batches:
        ours.update(objective.counts(batch))
    counts = dict(zip(ours, sum_over_ranks(list(ours.values())), strict=True))
    return engine.step(
        batches, lambda sums: torch.stack([sums[term] / max(counts[term], 1) for term in sums]).sum(), rate
    )


def local_device() -> torch.device:
    if dist.get_backend() == "nccl":
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return torch.device("cpu")


def sum_over_ranks(values: list[float]) -> list[float]:
    totals = torch.tensor(values, dtype=torch.float64, device=local_device())
    dist.all_reduce(totals)
    return totals.tolist()


def _is_due(every: int | timedelta, step: int, seconds_since: float) -> bool:
    return step % every == 0 if isinstance(every, int) else seconds_since >= every.total_seconds()


def _micro_batch(architecture: Architecture, example_tokens: float, device: torch.device) -> int:
    """On a CPU, about what stays in its caches. On a GPU, activations that fill a third of its memory."""
    tokens = 2048.0
    if device.type == "cuda":
        token_bytes = 60 * architecture.layers * architecture.width + 16 * architecture.vocab_size
        tokens = torch.cuda.get_device_properties(device).total_memory / 3 / token_bytes
    return max(1, int(tokens / example_tokens))

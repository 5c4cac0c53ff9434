"""One step: its batches, prepared ahead, and its update, whose figures are read later."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pfm_core.devices import Fetch, send
from pfm_core.objectives.objective import Objective
from pfm_core.training.pulse import Pulse
from pfm_core.training.zero import Engine

T = TypeVar("T")
_AHEAD = 8  # steps


def _cut(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    bounds = [len(items) * part // parts for part in range(parts + 1)]
    return [items[start:stop] for start, stop in itertools.pairwise(bounds)]


def prefetched(
    objective: Objective[Any], steps: Iterable[int], batch_size: int, micro_batches: int
) -> Iterator[tuple[int, list[Any]]]:
    """Each step with our part of its examples. ZeRO needs as many micro-batches on every rank, empty or not."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def prepare(step: int) -> tuple[int, list[Any]]:
        ours = _cut(objective.order(range((step - 1) * batch_size, step * batch_size)), ranks)[rank]
        return step, [objective.prepare(places) for places in _cut(ours, micro_batches)]

    ahead: deque[Future[tuple[int, list[Any]]]] = deque()
    with ThreadPoolExecutor(1) as thread:
        for step in steps:
            ahead.append(thread.submit(prepare, step))
            if len(ahead) > _AHEAD:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def take_step(
    engine: Engine, objective: Objective[Any], batches: list[Any], step: int, wants_checkpoint: bool, pulse: Pulse
) -> Fetch:
    """Update, with each term of the loss divided by its count over all ranks.

    Gives how many ranks want a checkpoint and how many to stop, the gradient's norm, whether the update was
    taken, and the terms.
    """
    ours: Counter[str] = Counter()
    for batch in batches:
        ours.update(objective.counts(batch))
    pulse.beat()
    totals = send(torch.tensor([*ours.values(), wants_checkpoint, pulse.stopping], dtype=torch.float64), engine.device)
    dist.all_reduce(totals)
    counts = dict(zip(ours, totals[:-2].float().clamp(min=1), strict=True))

    def loss_of(sums: dict[str, Tensor]) -> Tensor:
        return torch.stack([sums[term] / counts[term] for term in counts])

    pulse.beat()
    loss, report = engine.step(batches, loss_of, step, pulse.beat)
    dist.all_reduce(loss)
    return Fetch(torch.cat([totals[-2:], send(report, engine.device), loss]))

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


def cut(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    bounds = [len(items) * part // parts for part in range(parts + 1)]
    return [items[start:stop] for start, stop in itertools.pairwise(bounds)]


class Feed:
    """Gives the steps their batches. This one prepares them ahead, as they depend on nothing but the step."""

    round = 1  # steps that belong together, so that no checkpoint may part them

    def __init__(self, objective: Objective[Any], batch_size: int, micro_batches: int) -> None:
        self.objective, self.batch_size, self.micro_batches = objective, batch_size, micro_batches

    def prepare(self, step: int) -> tuple[int, list[Any]]:
        """The step with our part of its examples. ZeRO needs as many micro-batches on every rank, empty or not."""
        places = self.objective.order(range((step - 1) * self.batch_size, step * self.batch_size))
        ours = cut(places, dist.get_world_size())[dist.get_rank()]
        return step, [self.objective.prepare(some) for some in cut(ours, self.micro_batches)]

    def batches(self, steps: Iterable[int]) -> Iterator[tuple[int, list[Any]]]:
        ahead: deque[Future[tuple[int, list[Any]]]] = deque()
        with ThreadPoolExecutor(1) as thread:
            for step in steps:
                ahead.append(thread.submit(self.prepare, step))
                if len(ahead) > _AHEAD:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

    def figures(self, step: int) -> dict[str, Any]:
        """For the log, of the step that was given last."""
        return {"tokens": self.objective.tokens_before(step * self.batch_size)}

    def fault(self, record: dict[str, Any]) -> str | None:
        """Why the run must end at a step with these figures."""
        return None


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

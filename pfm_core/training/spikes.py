"""Tell a lasting spike from a bad step, and keep the record of the batches that were skipped for it."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_core.training import ranks
from pfm_core.training.schedule import Schedule

LASTING = 10  # bad steps in a row
_REMEMBERED, _ENOUGH = 100, 20  # good losses
_STRIKES, _NEARBY = 3, 1000  # spikes within so many steps end the run


class SpikeWatch:
    """A step is bad if it was skipped, or if its loss is far above those of the good steps before it."""

    def __init__(self, schedule: Schedule, losses: Iterable[float]) -> None:
        self.schedule, self.lasting = schedule, min(LASTING, max(2, schedule.steps // 8))
        self.losses = deque(losses, _REMEMBERED)
        self.bad: list[tuple[int, float]] = []  # the steps since the last good one, and their losses

    def see(self, step: int, loss: float, taken: bool) -> None:
        if step in self.schedule.changes:
            self.losses.clear()  # other data has another loss
        if taken and math.isfinite(loss) and not self._is_high(loss):
            self.losses.append(loss)
            self.bad.clear()
        else:
            self.bad.append((step, loss))

    def _is_high(self, loss: float) -> bool:
        if not self.schedule.pretraining or not self.losses or loss <= self.losses[-1]:
            return False
        if len(self.losses) < _ENOUGH:
            return loss > max(self.losses) + 2
        recent = list(self.losses)[-_ENOUGH:]
        middle = statistics.median(recent)
        return loss > middle + 0.5 + 6 * statistics.median(abs(each - middle) for each in recent)

    def spike(self) -> dict[str, Any] | None:
        """The steps to skip, which begin somewhat before the first bad one, and why."""
        if len(self.bad) < self.lasting:
            return None
        (first, _), (last, loss) = self.bad[0], self.bad[-1]
        before = f" from {self.losses[-1]:.3g}" if self.losses else ""
        high = not math.isfinite(loss) or self._is_high(loss)
        reason = f"the loss went{before} to {loss:.3g}" if high else "the gradient was far too large or not finite"
        return {"first": max(1, first - self.lasting // 2), "last": last, "reason": f"{reason} at step {first}"}


class Rollbacks:
    """`rollbacks.json`: the stretches of steps that the run leaves out."""

    def __init__(self, folder: str, schedule: Schedule, inherited: list[dict[str, Any]]) -> None:
        self.url, self.schedule = f"{folder}/rollbacks.json", schedule
        self.spikes: list[dict[str, Any]] = ranks.from_first(lambda: storage.read_json(self.url)) or inherited

    def add(self, spike: dict[str, Any]) -> None:
        self.spikes = [*self.spikes, spike]
        nearby = sum(abs(each["last"] - spike["last"]) < _NEARBY for each in self.spikes)
        if nearby >= _STRIKES or len(self.skipped) > self.schedule.steps / 2:
            raise Failure(
                f"Training keeps diverging: {spike['reason']}, and rolling back past the batches has not helped. "
                f"Lower the learning_rate, now {self.schedule.learning_rate}, or look for junk in the data."
            )
        ranks.from_first(lambda: storage.write_json(self.url, self.spikes))

    @property
    def skipped(self) -> set[int]:
        return {step for spike in self.spikes for step in range(spike["first"], spike["last"] + 1)}

    def steps_after(self, done: int) -> Iterator[int]:
        skipped = self.skipped
        return (step for step in range(done + 1, self.schedule.steps + 1) if step not in skipped)

"""How long and how fast a run trains."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1. Until the decay, nothing depends on how many there are."""

    steps: int
    batch_size: int  # examples, or sequences, in a step
    optimizer: str
    learning_rate: float  # of the blocks' matrices
    weight_decay: float
    warmup_steps: int
    decay: float | None  # the share of the steps over which the rate falls in a line; None is a cosine
    relative_rates: Mapping[str, float] = field(default_factory=dict)  # of the other roles in `roles_of`
    clip: float = 1.0
    pretraining: bool = False  # only there are batches large and alike, so that an outlier means a fault
    changes: tuple[int, ...] = ()  # the steps at which other data begins

    @property
    def stable_until(self) -> int:
        """The last step from which a longer pretraining could go on, or 0."""
        return self.steps - self._decay_steps if self.pretraining and self.decay else 0

    @property
    def _decay_steps(self) -> int:
        return math.ceil((self.decay or 1) * self.steps)

    def rate_at(self, step: int) -> float:
        if self.decay:
            falling = min(1, (self.steps - step + 1) / self._decay_steps)
        else:
            along = max(0, step - self.warmup_steps - 1) / max(1, self.steps - self.warmup_steps)
            falling = (1 + math.cos(math.pi * along)) / 2
        return self.learning_rate * min(step / (self.warmup_steps + 1), falling)

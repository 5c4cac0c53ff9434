"""Learn from the rewards of the model's own replies: PPO (Schulman et al., 2017) and GRPO (Shao et al., 2024)."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pfm_core.devices import send
from pfm_core.models.model import Model
from pfm_core.objectives.tuning import Tuning
from pfm_core.shards.packing import Array, Reading, Rows, in_line
from pfm_core.tasks.task import Lesson

CLIP = 0.2  # of the ratio of a token's chances, now and when it was written
LAMBDA = 0.95  # of GAE, which discounts nothing
VALUE_WEIGHT = 0.1


@dataclass(frozen=True)
class Episode:
    """A reply, whose tokens are the reading's targets. Each array has a value for each of them."""

    reading: Reading
    reward: float
    logs: Array  # of their chances, when they were written
    reference: Array  # likewise under the first model
    values: Array | None = None


@dataclass(frozen=True)
class Batch:
    rows: Rows
    replies: int
    columns: Array  # [3, tokens]: the old log-probabilities, the advantages, and one of the method's own


class Policy(Tuning[Batch]):
    """Its lessons are prompts. A step's examples are the replies of the latest round, `samples` to each prompt."""

    value: nn.Module | None

    def __init__(
        self, model: Model, lessons: Sequence[Lesson], seed: int, beta: float, samples: int, budget: int
    ) -> None:
        """A reply has up to `budget` tokens."""
        super().__init__(model, lessons, seed)
        self.beta, self.samples, self.budget, self.longest = beta, samples, budget, self.longest + budget
        self._round: list[tuple[Reading, Array]] = []

    def tokens_before(self, place: int) -> int:
        """At most."""
        return super().tokens_before(place // self.samples) * self.samples + place * self.budget

    def learn_from(self, episodes: Sequence[Episode]) -> None:
        found = zip(episodes, self.columns(episodes), strict=True)
        self._round = [(each.reading, np.array([each.logs, *own], np.float32)) for each, own in found]

    @abstractmethod
    def columns(self, episodes: Sequence[Episode]) -> list[tuple[Array, Array]]:
        """For each reply, its tokens' advantages, and the method's own column."""

    def prepare(self, places: Sequence[int]) -> Batch:
        chosen = [place % len(self._round) for place in places]
        groups = itertools.groupby(chosen, lambda index: index // self.samples)
        rows = in_line([[self._round[index][0] for index in group] for _, group in groups])
        columns = np.concatenate([np.zeros((3, 0), np.float32), *(self._round[index][1] for index in chosen)], 1)
        return Batch(rows, len(chosen), columns)

    def surrogate(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each token: the clipped loss, its state, its log-probability, and the method's own column."""
        states, targets = self.model.scored(batch.rows)
        logs = self.model.head(states, targets, each=True)
        old, advantages, own = send(torch.from_numpy(batch.columns), logs.device)
        ratio = (logs - old).exp()
        return -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages), states, logs, own


def value_of(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The states are normalised, so that one rate suits every model."""
    return F.linear(F.layer_norm(states, states.shape[-1:]), weight, bias).float()


class _ValueHead(nn.Linear):
    def reset_parameters(self) -> None:
        for each in self.parameters():
            nn.init.zeros_(each)

    def forward(self, states: Tensor) -> Tensor:
        return value_of(states, self.weight, self.bias)


class Ppo(Policy):
    """As for language in Ziegler et al., 2019: each token pays for its KL, and the last one earns the reward."""

    def __init__(
        self, model: Model, lessons: Sequence[Lesson], seed: int, beta: float, samples: int, budget: int
    ) -> None:
        super().__init__(model, lessons, seed, beta, samples, budget)
        self.value = _ValueHead(model.architecture.width, 1)

    def columns(self, episodes: Sequence[Episode]) -> list[tuple[Array, Array]]:
        """GAE (Schulman et al., 2016), standardised over the round, and the returns."""
        from scipy.signal import lfilter  # which no other finetuning should wait for

        advantages = []
        for each in episodes:
            assert each.values is not None, "a rollout asks the value head"
            surprises = self.beta * (each.reference - each.logs) + np.diff(each.values, append=each.reward)
            advantages.append(lfilter([1], [1, -LAMBDA], surprises[::-1])[::-1])
        centre, spread = (every := np.concatenate(advantages)).mean(), every.std() + 1e-8
        return [((own - centre) / spread, own + each.values) for own, each in zip(advantages, episodes, strict=True)]

    def counts(self, batch: Batch) -> dict[str, int]:
        return dict.fromkeys(("policy", "value"), len(batch.columns.T))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        assert self.value
        losses, states, _, returns = self.surrogate(batch)
        return {"policy": losses.sum(), "value": VALUE_WEIGHT * (self.value(states)[:, 0] - returns).square().sum() / 2}


class Grpo(Policy):
    """Equations 3 and 4 of the paper. A reply is measured against the others to its prompt."""

    value = None

    def columns(self, episodes: Sequence[Episode]) -> list[tuple[Array, Array]]:
        rewards = np.array([each.reward for each in episodes], float).reshape(-1, self.samples)
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
        return [
            (np.full(len(each.logs), own), each.reference) for own, each in zip(advantages.flat, episodes, strict=True)
        ]

    def counts(self, batch: Batch) -> dict[str, int]:
        return dict.fromkeys(("policy", "kl"), batch.replies)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        losses, _, logs, reference = self.surrogate(batch)
        owners = batch.rows.scored_owners()
        lengths = self.model.tensor(np.bincount(owners)[owners])
        divergence = (reference - logs).expm1() - (reference - logs)
        return {"policy": (losses / lengths).sum(), "kl": self.beta * (divergence / lengths).sum()}

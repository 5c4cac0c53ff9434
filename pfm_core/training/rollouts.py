"""Online reinforcement learning: in each round the model writes replies, and the next steps learn from them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pfm_core.inference.generation import Sampling, has_ended, sample, text_of
from pfm_core.inference.placement import frozen
from pfm_core.inference.scoring import token_scores
from pfm_core.models.model import Model
from pfm_core.objectives.policy import Episode, Policy, value_of
from pfm_core.shards.packing import Array, Reading
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.rewarded import Rewarded
from pfm_core.training import defaults, history, ranks
from pfm_core.training.loop import Trainer
from pfm_core.training.settings import Finetune
from pfm_core.training.steps import Feed, cut

_SAMPLES = 2  # in a round's record
_KL_MARGIN = 10  # nats in a reply, beyond one for each token


class Rollouts(Feed):
    """A round depends only on the weights and its number, so it is the same after a resume, and on any ranks."""

    objective: Policy

    def __init__(
        self, trainer: Trainer, task: Rewarded, examples: Examples, reference: Model, settings: Finetune
    ) -> None:
        super().__init__(trainer.objective, trainer.schedule.batch_size, trainer.arrangement.micro_batches)
        self.engine, self.pulse, self.task, self.examples = trainer.engine, trainer.pulse, task, examples
        self.reference, self.settings, self.round = reference, settings, defaults.updates(settings)
        self.sampling = Sampling(self.objective.budget, 1, top_k=0, stop=settings.stop, seed=self.objective.seed)
        self.scalars, self._figures = self.engine.optimiser.scalars, dict[str, Any]()  # checkpoints keep the former
        for name in ("tokens", "reward_centre", "reward_spread"):
            self.scalars[name] = torch.zeros((), dtype=torch.float64)

    def batches(self, steps: Iterable[int]) -> Iterator[tuple[int, list[Any]]]:
        for number, some in itertools.groupby(steps, lambda step: (step - 1) // self.round):
            with self.pulse.slow_work():
                self._roll_out(number)
            for step in some:
                yield self.prepare(step)
                self._figures.pop("samples", None)

    def figures(self, step: int) -> dict[str, Any]:
        return {"tokens": int(self.scalars["tokens"]), **self._figures}

    def fault(self, record: dict[str, Any]) -> str | None:
        if record["kl"] <= (limit := self.settings.max_kl or _KL_MARGIN + record["length"]):
            return None
        return (
            f"The KL ran away: at step {record['step']:,} a reply is {record['kl']:.3g} nats from the model that "
            f"training began with, and the limit is {limit:.3g}. So far out, replies tend to exploit the reward. "
            f"Raise `beta` (now {self.objective.beta:g}) or lower `learning_rate`. To go on anyway, raise `max_kl`."
        )

    def _roll_out(self, number: int) -> None:
        copies = self.objective.samples
        places = range(number * self.batch_size // copies, (number + 1) * self.batch_size // copies)
        played = ranks.from_each(self._play(cut(places, dist.get_world_size())[dist.get_rank()]))
        episodes, texts = zip(*itertools.chain(*played), strict=True)
        rewards = np.array([each.reward for each in episodes], float)
        shown = zip(self.objective.indices(places[:_SAMPLES]), texts[::copies], rewards[::copies], strict=False)
        ends = [has_ended(self.reference, each.reading.targets, self.sampling.stop) for each in episodes]
        self._figures = {
            "reward": float(rewards.mean()),
            "kl": float(np.mean([(each.logs - each.reference).sum() for each in episodes])),
            "length": float(np.mean([len(each.logs) for each in episodes])),
            "stopped": float(np.mean(ends)),
            "samples": [self.task.sample(self.examples, *each) for each in shown],
        }
        self.scalars["tokens"] += sum(len(each.reading) for each in episodes)
        if self.objective.value:
            rewards = self._standardised(rewards)
        self.objective.learn_from([replace(each, reward=own) for each, own in zip(episodes, rewards, strict=True)])

    def _standardised(self, rewards: Array) -> Array:
        """By the first round's, so that `beta` and the value head suit a reward of any scale."""
        centre, spread = self.scalars["reward_centre"], self.scalars["reward_spread"]
        if not spread:
            centre.fill_(rewards.mean())
            spread.fill_(rewards.std() or 1)
        return (rewards - centre.item()) / spread.item()

    def _play(self, places: Sequence[int]) -> list[tuple[Episode, str]]:
        """The replies to the prompts at those places, each with its text."""
        policy, copies = self.objective, self.objective.samples
        actor = frozen(policy.exported(self.engine.whole), self.engine.dtype)
        value = [self.engine.whole(f"value.{name}").to(actor.device) for name in ("weight", "bias") if policy.value]
        indices = policy.indices(places)
        prompts = [policy.lessons[index].readings[0].ids for index in indices]
        written = sample(actor, prompts, self.sampling, copies=copies, keys=places)

        pairs = [(prompts[number // copies], new) for number, new in enumerate(written)]
        texts = [text_of(actor, *pair, self.sampling.stop) for pair in pairs]
        rewards = self.task.rewards(self.examples.take(np.repeat(indices, copies).tolist()), texts)
        readings = [Reading([*prompt, *new[:-1]], new) for prompt, new in pairs]
        groups = [readings[start : start + copies] for start in range(0, len(readings), copies)]

        def values(states: Tensor) -> Tensor:
            return value_of(states, *value)

        ours, theirs = token_scores(actor, groups, more=values if value else None), token_scores(self.reference, groups)
        return [
            (Episode(reading, float(reward), own[:, 0], first[:, 0], *own.T[1:]), text)
            for reading, reward, own, first, text in zip(readings, rewards, ours, theirs, texts, strict=True)
        ]


def closing_figures(folder: str) -> dict[str, Any]:
    """The means over the last tenth of the rounds, and the reward over the first tenth."""
    rounds = ranks.from_first(lambda: [each for each in history.logged_steps(folder) if "samples" in each])
    first, last = rounds[: (tenth := math.ceil(len(rounds) / 10))], rounds[-tenth:]
    means = {name: float(np.mean([each[name] for each in last])) for name in ("reward", "kl", "length", "stopped")}
    return means | {"first_reward": float(np.mean([each["reward"] for each in first]))}

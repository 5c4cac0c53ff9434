"""Score a model as it trains, keep the weights that scored best, and say when to give up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pfm_core.training.optimiser import Optimiser, Slice


@dataclass(frozen=True)
class Validation:
    metric: str
    score: Callable[[], float]  # called on all ranks, and alike on all
    every: int  # steps
    patience: int | None  # scores in a row that are worse than the best


class Selection:
    """All that it knows is among the optimiser's state, so checkpoints keep it and reshard it."""

    def __init__(self, validation: Validation, optimiser: Optimiser) -> None:
        self.validation, self.weights, self.scalars = validation, optimiser.weights, optimiser.scalars
        self.sign = -1 if validation.metric in ("loss", "mse") else 1
        self.best = {name: torch.zeros_like(values, device="cpu") for name, values in self.weights.items()}
        for name, values in self.best.items():
            optimiser.state[f"best:{name}"] = Slice(optimiser.state[f"weight:{name}"].start, values)
        for name in ("best_score", "best_step", "last_step", "misses"):
            self.scalars[name] = torch.zeros((), dtype=torch.float64)

    def judge(self, step: int) -> float:
        """Of equal scores the later counts, so a run that has yet to learn anything is not given up."""
        score = self.validation.score()
        self.scalars["last_step"].fill_(step)
        self.scalars["misses"] += 1
        if not self.scalars["best_step"] or not self.sign * score < self.sign * self.scalars["best_score"]:
            for name, value in {"best_score": score, "best_step": step, "misses": 0}.items():
                self.scalars[name].fill_(value)
            for name, values in self.best.items():
                values.copy_(self.weights[name])
        return score

    @property
    def has_given_up(self) -> bool:
        return bool(self.validation.patience and self.scalars["misses"] >= self.validation.patience)

    def conclude(self) -> dict[str, Any]:
        """Put the best weights in place, and report on them."""
        for name, values in self.best.items():
            self.weights[name].copy_(values)
        best = {"score": self.scalars["best_score"].item(), "step": int(self.scalars["best_step"])}
        return {"validation": {"metric": self.validation.metric, **best}, "steps": int(self.scalars["last_step"])}

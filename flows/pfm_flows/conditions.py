"""The conditions under `promote`, such as `sentiment.accuracy >= production - 1%`."""

import operator
import re
from dataclasses import dataclass

_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_NUMBER = r"(\d+\.?\d*|\.\d+)(%?)"
_CONDITION = re.compile(rf"([\w-]+)\.(\w+) *(>=|<=|>|<) *(?:{_NUMBER}|(production)(?: *([+-]) *{_NUMBER})?)")


@dataclass(frozen=True)
class Condition:
    text: str
    evaluation: str  # or `pretrain`, for the held-out text
    metric: str
    comparison: str
    factor: float  # the limit is this times production's score, plus `offset`
    offset: float

    @staticmethod
    def parse(text: str) -> "Condition":
        if not (match := _CONDITION.fullmatch(text := " ".join(text.split()))):
            raise ValueError(f"'{text}' is no condition such as `mood.accuracy >= 0.8` or `mood.f1 >= production - 1%`")
        *parts, number, percent, relative, sign, margin, share = match.groups()
        evaluation, metric, comparison = parts
        if not relative:
            return Condition(text, evaluation, metric, comparison, 0, float(number) / (100 if percent else 1))
        change = float(f"{sign}{margin}") if sign else 0
        return Condition(text, evaluation, metric, comparison, *((1 + change / 100, 0) if share else (1, change)))

    @property
    def score(self) -> str:
        return f"{self.evaluation}.{self.metric}"

    def limit(self, production: float | None) -> float | None:
        """None if there is nothing to compare with."""
        if self.factor and production is None:
            return None
        return self.factor * (production or 0) + self.offset

    def holds(self, value: float, limit: float) -> bool:
        return bool(_OPERATORS[self.comparison](round(value, 12), round(limit, 12)))  # 0.8 - 0.1 is not quite 0.7

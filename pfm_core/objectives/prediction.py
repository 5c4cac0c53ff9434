"""Cross-entropy at the positions of packed rows that have a target."""

from torch import Tensor

from pfm_core.objectives.objective import Objective
from pfm_core.shards.packing import IGNORE, Array, Rows


def given(column: Array) -> int:
    return int((column != IGNORE).sum())


class Prediction(Objective[Rows]):
    def counts(self, batch: Rows) -> dict[str, int]:
        return {"cross_entropy": given(batch.targets)}

    def forward(self, batch: Rows) -> dict[str, Tensor]:
        return {"cross_entropy": self.model.head(*self.model.scored(batch))}

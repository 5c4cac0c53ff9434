"""Cross-entropy at the positions of packed rows that have a target."""

import numpy as np
import torch
from torch import Tensor

from pfm_core.devices import send
from pfm_core.models.transformer import Transformer
from pfm_core.objectives.objective import Objective
from pfm_core.shards.packing import IGNORE, Rows


def scored_states(model: Transformer, rows: Rows) -> tuple[Tensor, Tensor]:
    """The final states [scored, width] and targets [scored], so that the head runs only where it counts."""
    scored = np.flatnonzero(rows.targets != IGNORE)
    ids, index, targets = (
        send(torch.from_numpy(array.astype(np.int64)), model.device)
        for array in (rows.ids, scored, rows.targets.ravel()[scored])
    )
    states = model.states(ids, torch.from_numpy(rows.positions())).flatten(0, 1)
    return states if len(index) == len(states) else states.index_select(0, index), targets


class Prediction(Objective[Rows]):
    def counts(self, batch: Rows) -> dict[str, int]:
        return {"cross_entropy": int((batch.targets != IGNORE).sum())}

    def forward(self, batch: Rows) -> dict[str, Tensor]:
        return {"cross_entropy": self.model.head(*scored_states(self.model, batch))}

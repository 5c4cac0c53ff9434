"""Direct preference optimisation: equation 7 of Rafailov et al., 2023."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pfm_core.devices import send
from pfm_core.models.model import Model
from pfm_core.objectives.tuning import Tuning
from pfm_core.shards.packing import Array, Rows, in_line
from pfm_core.tasks.task import Lesson

Batch = tuple[Rows, Array]  # with each pair's `reference`


class Preference(Tuning[Batch]):
    """Fill in `reference`: for each pair, the first model's log-probability of chosen less that of rejected."""

    def __init__(self, model: Model, lessons: Sequence[Lesson], seed: int, beta: float) -> None:
        super().__init__(model, lessons, seed)
        self.beta, self.reference = beta, np.zeros(len(lessons), np.float32)

    def prepare(self, places: Sequence[int]) -> Batch:
        indices = self.indices(places)
        return in_line([self.lessons[index].readings for index in indices]), self.reference[indices]

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"preference": len(batch[1])}

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        (rows, reference), model = batch, self.model
        logs, owners = model.head(*model.scored(rows), each=True), rows.scored_owners()
        chosen, rejected = logs.new_zeros(2 * len(reference)).index_add(0, model.tensor(owners), logs).view(-1, 2).T
        margins = chosen - rejected - send(torch.from_numpy(reference), logs.device)
        return {"preference": -F.logsigmoid(self.beta * margins).sum()}

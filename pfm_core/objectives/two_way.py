"""ELMo's: one LSTM predicts the next word and the other the previous one, through the same head."""

from torch import Tensor

from pfm_core.models.elmo import Elmo
from pfm_core.objectives.prediction import given
from pfm_core.objectives.pretraining import Pretraining
from pfm_core.shards.packing import Rows


class TwoWay(Pretraining):
    model: Elmo

    def counts(self, batch: Rows) -> dict[str, int]:
        return {"next": given(batch.targets), "previous": given(batch.extras["previous"])}

    def forward(self, batch: Rows) -> dict[str, Tensor]:
        model, (onward, backward) = self.model, self.model.directions(batch)
        return {
            "next": model.head(*model.pick(onward[-1], batch.targets)),
            "previous": model.head(*model.pick(backward[-1], batch.extras["previous"])),
        }

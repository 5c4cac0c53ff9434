"""The losses that join that on masked tokens."""

import numpy as np
import torch
from torch import Tensor, nn

from pfm_core.models.layers import Dense, norm
from pfm_core.models.model import Model
from pfm_core.objectives.prediction import given
from pfm_core.objectives.pretraining import Pretraining
from pfm_core.objectives.series import Series
from pfm_core.shards.packing import IGNORE, Rows

_OFFSETS, _OFFSET_WIDTH = 64, 200  # later tokens of a span share the last embedding


class WithSentences(Pretraining):
    """Whether the second of two texts is the one that followed: BERT's `nsp`, or ALBERT's `sop`."""

    def counts(self, batch: Rows) -> dict[str, int]:
        return {"masked": given(batch.targets), "sentence": given(batch.extras["sentence"])}

    def forward(self, batch: Rows) -> dict[str, Tensor]:
        model = self.model
        assert model.pooler, "the objective has adapted the model"
        assert model.sentence_head
        states = model.read(batch)
        (masked, targets), (firsts, labels) = (
            model.pick(states, each) for each in (batch.targets, batch.extras["sentence"])
        )
        return {
            "masked": model.head(model.features(masked), targets),
            "sentence": model.sentence_head(model.pooler(firsts), labels),
        }


class SpanBoundary(Pretraining):
    """Joshi et al., 2020: predict each masked token also from the two that border its span, and its place in it."""

    def __init__(self, model: Model, series: Series) -> None:
        super().__init__(model, series)
        own, offset_width = model.architecture, min(_OFFSET_WIDTH, model.architecture.width)
        with torch.device("meta"):
            self.helper = nn.ModuleDict()
            self.helper["offset_embedding"] = nn.Embedding(_OFFSETS, offset_width)
            self.helper["layers"] = nn.Sequential(
                Dense(2 * own.width + offset_width, own.width, "gelu", True, norm(own)),
                Dense(own.width, own.token_width, "gelu", True, norm(own, own.token_width)),
            )
        self.initialise(self.helper, own)

    def counts(self, batch: Rows) -> dict[str, int]:
        return dict.fromkeys(("masked", "boundary"), given(batch.targets))

    def forward(self, batch: Rows) -> dict[str, Tensor]:
        model, states = self.model, self.model.read(batch)
        masked, targets = model.pick(states, batch.targets)
        # A text's special tokens are never masked, so a span's borders are in its own text.
        places, seen = (np.flatnonzero(test(batch.targets, IGNORE)) for test in (np.not_equal, np.equal))
        before, after = seen[seen.searchsorted(places) + np.array([[-1], [0]])]
        offsets = self.helper["offset_embedding"](model.tensor(np.minimum(places - before, _OFFSETS) - 1))
        borders = [states.index_select(0, model.tensor(each)) for each in (before, after)]
        return {
            "masked": model.head(model.features(masked), targets),
            "boundary": model.head(self.helper["layers"](torch.cat([*borders, offsets], -1)), targets),
        }

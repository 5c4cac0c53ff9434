"""Predict each next token."""

from collections.abc import Sequence

from pfm_core.models.transformer import Transformer
from pfm_core.objectives.prediction import Prediction
from pfm_core.shards.mixture import Mixture
from pfm_core.shards.packing import Rows


class Causal(Prediction):
    def __init__(self, model: Transformer, mixture: Mixture) -> None:
        super().__init__(model, mixture.context)
        self.mixture = mixture

    def order(self, places: Sequence[int]) -> Sequence[int]:
        return self.mixture.by_lane(places)

    def prepare(self, places: Sequence[int]) -> Rows:
        return self.mixture.rows(places)

    def tokens_before(self, place: int) -> int:
        return place * self.mixture.context

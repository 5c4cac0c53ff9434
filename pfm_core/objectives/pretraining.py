"""The loss on a series' targets, which is all of most pretraining objectives."""

import pkgutil
from collections.abc import Sequence

from torch import nn

from pfm_core.models.architecture import Architecture
from pfm_core.models.blueprint import initial_weights
from pfm_core.models.model import Model
from pfm_core.objectives.prediction import Prediction
from pfm_core.objectives.series import Series
from pfm_core.shards.packing import Rows


class Pretraining(Prediction):
    def __init__(self, model: Model, series: Series) -> None:
        super().__init__(model, series.sequences.context)
        self.series = series

    @staticmethod
    def of(model: Model, series: Series) -> "Pretraining":
        objective: Pretraining = pkgutil.resolve_name(f"{__package__}.{series.settings.method.loss}")(model, series)
        return objective

    def initialise(self, helper: nn.Module, architecture: Architecture) -> None:
        """Give a module on the meta device the weights of a new model."""
        weights = initial_weights(helper, architecture, self.series.seed + 1)
        helper.load_state_dict({name: weights(name) for name, _ in helper.named_parameters()}, False, assign=True)

    def order(self, places: Sequence[int]) -> Sequence[int]:
        return self.series.sequences.by_lane(places)

    def prepare(self, places: Sequence[int]) -> Rows:
        return self.series.rows(places)

    def tokens_before(self, place: int) -> int:
        return place * self.series.sequences.context

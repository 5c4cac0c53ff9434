"""ELECTRA (Clark et al., 2020): a small generator fills the masks, and the model finds what it changed."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pfm_core.devices import send
from pfm_core.models.model import Model
from pfm_core.models.transformer import Transformer
from pfm_core.objectives.prediction import given
from pfm_core.objectives.pretraining import Pretraining
from pfm_core.objectives.series import Series
from pfm_core.shards.packing import IGNORE, Rows

DETECTION_WEIGHT = 50


class ReplacedTokens(Pretraining):
    def __init__(self, model: Model, series: Series) -> None:
        super().__init__(model, series)
        # A third as wide, as in the paper's base model, but with a head for each side of a mask.
        own, heads = model.architecture, max(2, model.architecture.heads // 3)
        head_width = own.head_width if own.heads >= 6 else -(-own.head_width // 2)
        small = replace(own, heads=heads, kv_heads=heads, head_width=head_width, width=heads * head_width)
        small = replace(small, output="masked", embedding_width=own.token_width, mlp_width=4 * small.width)
        with torch.device("meta"):
            self.generator = Transformer(small, model.tokenizer)
        self.initialise(self.generator, small)
        for name in ("embedding", "position_embedding", "segment_embedding"):
            getattr(self.generator, name).weight = getattr(model, name).weight
        self.generator.tie()

    def counts(self, batch: Rows) -> dict[str, int]:
        return {"generator": given(batch.targets), "detection": given(batch.extras["original"])}

    def forward(self, batch: Rows) -> dict[str, Tensor]:
        model, (features, targets) = self.model, self.generator.scored(batch)
        logits = self.generator.head(features).float()
        ids, original = self.filled(batch, logits.detach()), batch.extras["original"]
        states, truth = model.pick(model.states(ids, torch.from_numpy(batch.positions())).flatten(0, 1), original)
        is_replaced = model.pick(ids.flatten(), original)[0] != truth  # a right guess counts as the original
        scores = model.head(model.features(states))[:, 0].float()
        detection = F.binary_cross_entropy_with_logits(scores, is_replaced.float(), reduction="sum")
        return {
            "generator": F.cross_entropy(logits, targets, reduction="sum"),
            "detection": DETECTION_WEIGHT * detection,
        }

    def filled(self, batch: Rows, logits: Tensor) -> Tensor:
        """The ids, with a sample at each target. The batch brings the random numbers, so any rank draws alike."""
        model, places = self.model, np.flatnonzero(batch.targets != IGNORE)
        below = logits[:, : model.tokenizer.vocab_size].softmax(-1).cumsum(-1)
        luck = send(torch.from_numpy(batch.extras["luck"].ravel()[places, None]).float(), model.device)
        samples = torch.searchsorted(below, luck * below[:, -1:])[:, 0]
        return model.tensor(batch.ids).flatten().index_put((model.tensor(places),), samples).view(batch.ids.shape)

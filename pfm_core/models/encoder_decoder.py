"""A decoder that also attends to an encoder's states (Vaswani et al., 2017)."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pfm_core.models.architecture import Architecture
from pfm_core.models.attention import Layout
from pfm_core.models.cache import KVCache
from pfm_core.models.families import FAMILIES
from pfm_core.models.kernels import Masked
from pfm_core.models.transformer import Transformer
from pfm_core.shards.packing import Rows
from pfm_tokenizers import Tokenizer


class EncoderDecoder(Transformer):
    def __init__(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        super().__init__(architecture, tokenizer)
        half = replace(architecture, layers=architecture.encoder_layers, encoder_layers=0, causal=False)
        self.encoder = Transformer(half.for_output("states"), tokenizer)
        self.tie()

    def tie(self) -> None:
        super().tie()
        if hasattr(self, "encoder"):
            self.encoder.embedding.weight = self.embedding.weight

    @property
    def start_id(self) -> int:
        return FAMILIES[self.architecture.family].decoder_start(self.tokenizer)

    def read(self, rows: Rows) -> Tensor:
        """The decoder reads `rows` one token late. Without a source of their own, the encoder reads them too."""
        source, late = rows.source or rows, np.where(rows.starts, self.start_id, np.roll(rows.ids, 1, axis=1))
        across = self.across(source, rows, None)
        return self.states(self.tensor(late), torch.from_numpy(rows.positions()), across=across).flatten(0, 1)

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Tensor:
        """The logits of each of `targets`, by default `ids` again, given `ids` and the targets before it."""
        if targets is None:
            return super().forward(ids)
        rows = replace(Rows.of(targets.cpu().numpy()), source=Rows.of(ids.cpu().numpy()))
        logits: Tensor = self.head(self.read(rows).unflatten(0, targets.shape))
        return logits

    def across(self, source: Rows, target: Rows, cache: KVCache | None) -> Layout:
        states = self.encoder.read(source).unflatten(0, source.ids.shape)
        queries, keys = (self.tensor(each.positions()) for each in (target, source))
        return Layout(Masked.across(queries, keys, states.dtype), cache=cache, source=states)

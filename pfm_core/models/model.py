"""What every network has: a way from packed rows to states, and from states to the head."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pfm_core.devices import send
from pfm_core.models.architecture import Architecture
from pfm_core.models.head import Head
from pfm_core.models.layers import Dense, norm
from pfm_core.shards.packing import IGNORE, Array, Rows
from pfm_tokenizers import Tokenizer


class Model(nn.Module):
    embedding: nn.Embedding

    def __init__(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.architecture, self.tokenizer = architecture, tokenizer

    def add_head(self, width: int) -> None:
        """The layers between states of that `width` and the architecture's output."""
        own = self.architecture
        pools = own.pooler and (own.pools or own.sentence_head)
        self.pooler = Dense(width, width, own.pooler, True, None) if own.pooler and pools else None
        self.sentence_head = Head(width, 2, bias=True) if own.sentence_head and own.outputs else None
        self.transform: Dense | None = None
        if own.transform and own.outputs and not (own.labels and own.pooler):
            inner = own.token_width if own.gives_tokens else width
            after = None if own.output == "replaced" else norm(own, inner)
            self.transform, width = Dense(width, inner, own.activation, own.bias, after), inner
        if own.outputs:
            self.head = Head(width, own.outputs, own.head_bias or bool(own.labels and (own.pooler or not own.pools)))
        self.tie()

    def tie(self) -> None:
        if self.architecture.tied and self.architecture.gives_tokens:
            self.head.weight = self.embedding.weight

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def tensor(self, array: Array) -> Tensor:
        return send(torch.from_numpy(array.astype(np.int64)), self.device)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.encode_all(texts)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids)

    def inputs(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text as the model reads it, cut to its context."""
        return [self.tokenizer.framed(ids, self.architecture.context) for ids in self.encode(texts)]

    def states(self, ids: Tensor, positions: Tensor) -> Tensor:
        """[batch, length, width]. `positions`, on the host, restart where a document begins."""
        raise NotImplementedError

    def read(self, rows: Rows) -> Tensor:
        """The states of all positions, [rows * length, width]."""
        return self.states(self.tensor(rows.ids), torch.from_numpy(rows.positions())).flatten(0, 1)

    def pick(self, states: Tensor, column: Array) -> tuple[Tensor, Tensor]:
        """The states at which `column` has a value, and those values."""
        places = np.flatnonzero(column != IGNORE)
        picked = states if len(places) == len(states) else states.index_select(0, self.tensor(places))
        return picked, self.tensor(column.ravel()[places])

    def pool(self, states: Tensor, rows: Rows, pooling: str) -> tuple[Tensor, Tensor]:
        """A state for each document whose last position has a target, and those targets."""
        lasts = np.flatnonzero(rows.targets != IGNORE)
        lengths, targets = rows.positions().ravel()[lasts] + 1, self.tensor(rows.targets.ravel()[lasts])
        if pooling != "mean":
            return states.index_select(0, self.tensor(lasts - (lengths - 1) * (pooling == "cls"))), targets
        documents = rows.starts.ravel().cumsum() - 1
        sums = states.new_zeros(documents[-1] + 1, states.shape[1], dtype=torch.float32)
        sums = sums.index_add(0, self.tensor(documents), states.float())[self.tensor(documents[lasts])]
        return (sums / self.tensor(lengths)[:, None]).to(states.dtype), targets

    def features(self, states: Tensor) -> Tensor:
        """What the head takes."""
        layer = (self.pooler if self.architecture.pools else None) or self.transform
        features: Tensor = layer(states) if layer else states
        return features

    def scored(self, rows: Rows, states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The head's inputs and their targets, so that the head runs only where it counts."""
        states, own = self.read(rows) if states is None else states, self.architecture
        states, targets = self.pool(states, rows, own.pooling) if own.pools else self.pick(states, rows.targets)
        return self.features(states), targets

    def forward(self, ids: Tensor) -> Tensor:
        """For texts of one length: logits at each position, a classifier's for each text, or else the states."""
        rows = Rows.of(ids.cpu().numpy())
        if self.architecture.pools:
            rows.targets[:, -1] = 0
        states = self.scored(rows)[0] if self.architecture.pools else self.read(rows).unflatten(0, ids.shape)
        if not self.architecture.outputs:
            return states
        logits: Tensor = self.head(states if self.architecture.pools else self.features(states))
        return logits

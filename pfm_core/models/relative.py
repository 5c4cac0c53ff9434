"""Attention by relative positions (Dai et al., 2019), and the two networks that are built on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pfm_core.devices import send
from pfm_core.models.architecture import Architecture
from pfm_core.models.attention import Attention
from pfm_core.models.kernels import Masked, distances, unseen
from pfm_core.models.layers import Block
from pfm_core.models.model import Model
from pfm_core.shards.packing import IGNORE, Rows
from pfm_tokenizers import Tokenizer


@dataclass(frozen=True)
class Relations:
    """How each query stands to each key. The last two axes are [queries, keys]."""

    mask: Tensor
    sinusoids: Tensor  # [distances, width]
    distance: Tensor  # a row of `sinusoids`
    keys: Callable[[Tensor], Tensor]  # the states to attend to, given those of the queries
    apart: Tensor | None = None  # whether the two are in different segments

    @staticmethod
    def of(
        x: Tensor, hidden: Tensor, distance: Tensor, span: range, keys: Callable[[Tensor], Tensor], apart: Tensor | None
    ) -> "Relations":
        """`span` holds every distance that is not `hidden`."""
        frequencies = 1 / 10_000 ** (torch.arange(0, x.shape[-1], 2, device=x.device) / x.shape[-1])
        angles = torch.arange(span.start, span.stop, device=x.device)[:, None] * frequencies
        sinusoids, rows = torch.cat([angles.sin(), angles.cos()], -1), (distance - span.start).clamp(0, len(span) - 1)
        return Relations(Masked.of(hidden, x.dtype).mask, sinusoids.to(x.dtype), rows, keys, apart)


class RelativeAttention(Attention):
    """A query also scores its key's distance and segment, with a learnt bias for each of the three."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        inner = architecture.heads * architecture.head_width
        self.position = nn.Linear(architecture.width, inner, bias=False)
        self.content_bias, self.position_bias = nn.Parameter(torch.zeros(inner)), nn.Parameter(torch.zeros(inner))
        if architecture.segments:
            self.segment_bias, self.segments = nn.Parameter(torch.zeros(inner)), nn.Parameter(torch.zeros(2 * inner))

    def forward(self, x: Tensor, relations: Relations) -> Tensor:  # type: ignore[override]
        query, source = self.query(x), relations.keys(x)

        def scores(bias: Tensor, keys: Tensor) -> Tensor:
            return torch.einsum("bqhd,khd->bhqk", self._heads(query + bias), self._heads(keys) * self.head_width**-0.5)

        by_distance = scores(self.position_bias, self.position(relations.sinusoids))
        mask = relations.mask + by_distance.gather(-1, relations.distance.expand(*by_distance.shape[:3], -1))
        if relations.apart is not None:  # what all of a query's keys get alike changes nothing
            same, other = self.segments.view(2, 1, -1)
            mask = torch.addcmul(mask, relations.apart, scores(self.segment_bias, other - same))
        heads = map(self._heads, (query + self.content_bias, self.key(source), self.value(source)))
        output: Tensor = self.out(Masked(mask)(*heads).flatten(2))
        return output


class _Relative(Model):
    def __init__(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        super().__init__(architecture, tokenizer)
        self.embedding = nn.Embedding(architecture.vocab_size, architecture.width)
        self.blocks = nn.ModuleList(Block(architecture, RelativeAttention) for _ in range(architecture.layers))
        self.add_head(architecture.width)

    def run(self, x: Tensor, relations: Relations) -> Tensor:
        for block in self.blocks:
            x = block(x, relations)
        return x


class TransformerXL(_Relative):
    """Reads a row in segments. Each layer also attends to its input in the segment before, but sends no gradient there.

    That input doesn't depend on later segments, so all of them are read at once.
    """

    def states(self, ids: Tensor, positions: Tensor) -> Tensor:
        size, (batch, length) = self.architecture.window or 1, ids.shape
        ids, positions = (F.pad(each, (0, -length % size)) for each in (ids, send(positions, ids.device)))

        def with_memory(x: Tensor) -> Tensor:
            memory = F.pad(x.detach().unflatten(0, (batch, -1)), (0, 0, 0, 0, 1, -1)).flatten(0, 1)
            return torch.cat([memory, x], 1)

        x = self.embedding(ids.view(-1, size)) * math.sqrt(self.architecture.width)
        hidden = unseen(positions.view(-1, size), size, causal=True, window=size)
        relations = Relations.of(x, hidden, distances(size, size, x.device), range(size + 1), with_memory, None)
        return self.run(x, relations).view(batch, -1, x.shape[-1])[:, :length]


class XLNet(_Relative):
    """Yang et al., 2019. The query stream knows where a target stands, but not what it is."""

    def __init__(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        super().__init__(architecture, tokenizer)
        self.query_embedding = nn.Embedding(1, architecture.width)

    def read(self, rows: Rows) -> Tensor:
        """The content stream's states, and at each target the query stream's.

        The rows' `order` is 0 for the context, and otherwise grows as the targets are predicted.
        """
        length, order = rows.ids.shape[1], rows.extras.get("order", np.zeros_like(rows.ids))
        is_target = (order > 0) & (rows.targets != IGNORE)
        # Both streams are queries of one attention. Rows with fewer targets are filled up with other places.
        queried = np.argsort(~is_target, axis=1, kind="stable")[:, : max(1, is_target.sum(1).max())]
        columns = np.hstack([np.broadcast_to(np.arange(length), rows.ids.shape), queried])  # of all queries
        latest = np.hstack([order, np.take_along_axis(np.maximum(order - 1, 0), queried, 1)])  # that each may see

        def by_pair(column: np.ndarray) -> tuple[Tensor, Tensor]:
            queries = self.tensor(np.take_along_axis(column, columns, 1))
            return queries[:, None, :, None], self.tensor(column)[:, None, None]

        later = self.tensor(latest)[:, None, :, None] < self.tensor(order)[:, None, None]
        hidden = later | torch.ne(*by_pair(rows.starts.cumsum(1)))
        x = self.embedding(self.tensor(rows.ids))
        x = torch.cat([x, self.query_embedding(self.tensor(np.zeros_like(queried)))], 1)
        distance, apart = torch.sub(*by_pair(columns[:, :length])), torch.ne(*by_pair(self._segments(rows)))
        span = range(1 - length, length)
        states = self.run(x, Relations.of(x, hidden, distance, span, lambda x: x[:, :length], apart.to(x.dtype)))

        taken = np.where(is_target, length + is_target.cumsum(1) - 1, np.arange(length))
        taken += np.arange(len(taken))[:, None] * columns.shape[1]
        return states.flatten(0, 1).index_select(0, self.tensor(taken.ravel()))

    def _segments(self, rows: Rows) -> np.ndarray:
        """A single text's are those of the template."""
        usual = sum((each.segment * (rows.ids == each.id) for each in self.tokenizer.frames[0]), 0 * rows.ids)
        return rows.extras.get("segments", usual)

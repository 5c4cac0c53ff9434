"""The stack that decoders and encoders share."""

import math

import torch
from torch import Tensor, nn

from pfm_core.devices import send
from pfm_core.models.architecture import Architecture
from pfm_core.models.attention import Layout
from pfm_core.models.cache import KVCache
from pfm_core.models.layers import Block, norm
from pfm_core.models.model import Model
from pfm_core.shards.packing import Rows
from pfm_tokenizers import Tokenizer

BUCKETS, FARTHEST = 32, 128  # of T5's relative positions


class Transformer(Model):
    def __init__(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        super().__init__(architecture, tokenizer)
        own, width = architecture, architecture.token_width
        self.embedding = nn.Embedding(own.vocab_size, width)
        learned = own.positions == "learned"
        self.position_embedding = nn.Embedding(own.context + own.position_offset, width) if learned else None
        self.position_bias = nn.Embedding(BUCKETS, own.heads) if own.positions == "buckets" else None
        self.segment_embedding = nn.Embedding(own.segments, width) if own.segments else None
        self.embedding_norm = norm(own, width) if own.embedding_norm else nn.Identity()
        self.projection = nn.Linear(width, own.width) if own.embedding_width else nn.Identity()
        blocks = [Block(own) for _ in range(1 if own.shared else own.layers)]
        if own.embedding_norm and not own.post_norm:
            blocks[0].attention_norm = nn.Identity()  # its input has just been normalised
        self.blocks = nn.ModuleList(blocks)
        self.norm = nn.Identity() if own.post_norm else norm(own)
        self.add_head(own.width)

    def states(
        self,
        ids: Tensor,
        positions: Tensor,
        cache: KVCache | None = None,
        segments: Tensor | None = None,
        across: Layout | None = None,
        in_line: bool = False,
    ) -> Tensor:
        own, x = self.architecture, self.embedding(ids)
        if self.position_embedding:
            x = x + self.position_embedding(send(positions + own.position_offset, x.device))
        if self.segment_embedding:
            x = x + self.segment_embedding(ids.new_zeros(1) if segments is None else segments % own.segments)
        x = self.projection(self.embedding_norm(x))

        kinds = list(map(own.is_local, range(own.layers)))
        layouts = {local: Layout.of(x, positions, own, cache, local, in_line) for local in set(kinds)}
        if self.position_bias:
            seen = ids.shape[1] + (cache.length if cache else 0)
            # Each distance is looked up once. A query's row is a stretch of them.
            buckets = _buckets(torch.arange(seen - 1, -ids.shape[1], -1, device=x.device), own.causal)
            layouts[False] = layouts[False].biased(
                self.position_bias(buckets).T.contiguous().unfold(1, seen, 1).flip(1)
            )
        for layer, local in enumerate(kinds):
            x = self.blocks[layer % len(self.blocks)](x, layouts[local], across)
        if cache:
            cache.length += ids.shape[1]
        states: Tensor = self.norm(x)
        return states

    def read(self, rows: Rows) -> Tensor:
        segments = self.tensor(rows.extras["segments"]) if "segments" in rows.extras else None
        ids, positions = self.tensor(rows.ids), torch.from_numpy(rows.positions())
        return self.states(ids, positions, segments=segments, in_line=rows.is_line).flatten(0, 1)


def _buckets(distance: Tensor, causal: bool) -> Tensor:
    """Half of a direction's buckets hold one distance each, and the others ever more (Raffel et al., 2020)."""
    count = BUCKETS if causal else BUCKETS // 2
    exact, size = count // 2, distance.abs()
    far = exact + (torch.log(size.clamp(min=1) / exact) / math.log(FARTHEST / exact) * (count - exact)).long()
    return torch.where(size < exact, size, far.clamp(max=count - 1)) + (BUCKETS - count) * (distance < 0)

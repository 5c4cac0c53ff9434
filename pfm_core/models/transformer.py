"""The block and the stack that every family shares."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from pfm_core.devices import send
from pfm_core.models.architecture import Architecture
from pfm_core.models.attention import Attention, KVCache, Layout
from pfm_core.models.head import Head
from pfm_core.models.norm import RMSNorm
from pfm_tokenizers import Tokenizer


def _norm(architecture: Architecture) -> nn.Module:
    norm = RMSNorm if architecture.norm == "rms" else nn.LayerNorm
    return norm(architecture.width, architecture.norm_eps)


class MLP(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, inner, bias = architecture.width, architecture.mlp_width, architecture.bias
        self.gate = nn.Linear(width, inner, bias) if architecture.gated else None
        self.up = nn.Linear(width, inner, bias)
        self.out = nn.Linear(inner, width, bias)
        self.activation = nn.SiLU() if architecture.activation == "silu" else nn.GELU("tanh")

    def forward(self, x: Tensor) -> Tensor:
        inner = self.activation(self.gate(x)) * self.up(x) if self.gate else self.activation(self.up(x))
        output: Tensor = self.out(inner)
        return output


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.attention_norm, self.attention = _norm(architecture), Attention(architecture)
        self.mlp_norm, self.mlp = _norm(architecture), MLP(architecture)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        x = x + self.attention(self.attention_norm(x), layout)
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class Transformer(nn.Module):
    """A language model, or a classifier if the architecture has labels."""

    def __init__(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.architecture, self.tokenizer = architecture, tokenizer
        width = architecture.width
        self.embedding = nn.Embedding(architecture.vocab_size, width)
        learned = architecture.positions == "learned"
        self.position_embedding = nn.Embedding(architecture.context, width) if learned else None
        self.blocks = nn.ModuleList(Block(architecture) for _ in range(architecture.layers))
        self.norm = _norm(architecture)
        self.head = Head(width, len(architecture.labels) or architecture.vocab_size)
        self.tie()

    def tie(self) -> None:
        if self.architecture.tied and not self.architecture.labels:
            self.head.weight = self.embedding.weight

    def as_classifier(self, labels: tuple[str, ...]) -> "Transformer":
        """Give the model a head for `labels`, unless it has that head already."""
        if labels != self.architecture.labels:
            self.architecture = replace(self.architecture, labels=labels)
            self.head = Head(self.architecture.width, len(labels))
            nn.init.zeros_(self.head.weight)
        return self

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def states(self, ids: Tensor, positions: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        """[batch, length, width] for the head. `positions`, on the host, restart where a document begins."""
        if positions is None:
            past = cache.length if cache else 0
            positions = torch.arange(past, past + ids.shape[1])[None]
        x = self.embedding(ids)
        if self.position_embedding:
            x = x + self.position_embedding(send(positions, x.device))
        layout = Layout.of(x, positions, self.architecture, cache)
        for block in self.blocks:
            x = block(x, layout)
        if cache:
            cache.length += ids.shape[1]
        states: Tensor = self.norm(x)
        return states

    def forward(self, ids: Tensor, positions: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        """Logits, [batch, length, vocabulary or labels]."""
        logits: Tensor = self.head(self.states(ids, positions, cache))
        return logits

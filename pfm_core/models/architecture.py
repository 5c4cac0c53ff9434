"""Everything that tells one Transformer from another, apart from its weights."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab_size: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    context: int
    positions: Literal["rotary", "learned"] = "rotary"
    rope_theta: float = 10_000.0
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    activation: Literal["silu", "gelu_new"] = "silu"
    gated: bool = True
    qk_norm: bool = False
    bias: bool = False
    tied: bool = False
    labels: tuple[str, ...] = ()  # a classifier's; a language model has none

    @property
    def matrix_parameters(self) -> int:
        """The weights that each token is multiplied by: all but norms, biases and input embeddings."""
        attention = 2 * self.head_width * (self.heads + self.kv_heads)
        mlp = (2 + self.gated) * self.mlp_width
        return self.width * (self.layers * (attention + mlp) + (len(self.labels) or self.vocab_size))

    @property
    def input_parameters(self) -> int:
        """The embeddings that are not also the head."""
        tokens = 0 if self.tied and not self.labels else self.vocab_size
        return self.width * (tokens + (self.context if self.positions == "learned" else 0))

    @property
    def embedding_scale(self) -> float:
        """How large a new model's embeddings are. If they serve as the head too, they must give small logits."""
        return 0.56 / math.sqrt(self.width) if self.tied else 0.3

    @property
    def training_flops_per_token(self) -> int:
        """Forward and backward, as in appendix B of the PaLM paper."""
        return 6 * self.matrix_parameters + 12 * self.layers * self.heads * self.head_width * self.context


def rows_of_logits(outputs: int, on_gpu: bool) -> int:
    """How many positions' logits the loss holds at a time."""
    return max(256, (1 << 28 if on_gpu else 1 << 21) // outputs)

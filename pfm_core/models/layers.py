"""The block that every Transformer is a stack of, and its parts."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pfm_core.models.architecture import Activation, Architecture
from pfm_core.models.attention import Attention, Layout
from pfm_core.models.norm import RMSNorm

ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_new": functools.partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
}


def norm(architecture: Architecture, width: int | None = None) -> nn.Module:
    if architecture.norm == "rms":
        return RMSNorm(width or architecture.width, architecture.norm_eps)
    return nn.LayerNorm(width or architecture.width, architecture.norm_eps, bias=architecture.bias)


class Dense(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, activation: Activation, bias: bool, norm: nn.Module | None) -> None:
        super().__init__()
        self.linear, self.activation = nn.Linear(inputs, outputs, bias), ACTIVATIONS[activation]()
        self.norm = norm or nn.Identity()


class MLP(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, inner, bias = architecture.width, architecture.mlp_width, architecture.bias
        self.gate = nn.Linear(width, inner, bias) if architecture.gated else None
        self.up = nn.Linear(width, inner, bias)
        self.out = nn.Linear(inner, width, bias)
        self.activation = ACTIVATIONS[architecture.activation]()

    def forward(self, x: Tensor) -> Tensor:
        inner = self.activation(self.gate(x)) * self.up(x) if self.gate else self.activation(self.up(x))
        output: Tensor = self.out(inner)
        return output


class Block(nn.Module):
    def __init__(self, architecture: Architecture, attention: Callable[[Architecture], nn.Module] = Attention) -> None:
        super().__init__()
        self.post_norm = architecture.post_norm
        self.attention_norm, self.attention = norm(architecture), attention(architecture)
        if architecture.encoder_layers:
            self.cross_norm, self.cross = norm(architecture), Attention(architecture)
        self.mlp_norm, self.mlp = norm(architecture), MLP(architecture)

    def forward(self, x: Tensor, layout: Any, across: Layout | None = None) -> Tensor:
        """`layout` is for the block's kind of attention, and `across` for that to an encoder."""
        x = self._add(x, self.attention_norm, self.attention, layout)
        if across:
            x = self._add(x, self.cross_norm, self.cross, across)
        return self._add(x, self.mlp_norm, self.mlp)

    def _add(self, x: Tensor, norm: nn.Module, layer: nn.Module, *arguments: Any) -> Tensor:
        output: Tensor = norm(x + layer(x, *arguments)) if self.post_norm else x + layer(norm(x), *arguments)
        return output

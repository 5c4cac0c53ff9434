"""Attention over packed documents."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from pfm_core.devices import send
from pfm_core.models.architecture import Architecture
from pfm_core.models.cache import KVCache
from pfm_core.models.kernels import Masked, Parts, Varlen, unseen
from pfm_core.models.norm import RMSNorm


@dataclass(frozen=True)
class Layout:
    """Where the tokens of a batch stand, worked out once for all layers."""

    attend: Masked | Parts | Varlen
    rotation: tuple[Tensor, Tensor] | None = None  # cosines and signed sines, [batch, new, 1, head_width]
    cache: KVCache | None = None
    source: Tensor | None = None  # what keys and values are made from, if not from the queries' states

    @staticmethod
    def of(
        x: Tensor,
        positions: Tensor,
        architecture: Architecture,
        cache: KVCache | None,
        local: bool,
        in_line: bool = False,
    ) -> "Layout":
        """`positions` is on the host, where counting the documents makes nothing wait."""
        on_device, causal, window = send(positions, x.device), architecture.causal, architecture.window
        window = window if local else None
        attend: Masked | Parts | Varlen
        if cache:
            attend = Masked.of(cache.unseen(x.shape[1], window, x.device), x.dtype, causal)
        elif architecture.positions != "buckets" and Varlen.suits(x, architecture.head_width):
            longest = 1 << int(positions.max()).bit_length() if in_line else x.shape[1]  # which seldom changes
            attend = Varlen.of(positions.expand(x.shape[:2]).numpy().ravel(), x.device, longest, causal, window)
        elif in_line:
            attend = Parts.of(positions.numpy().ravel(), x, window)
        else:
            attend = Masked.of(unseen(on_device, 0, causal, window), x.dtype, causal)
        if architecture.positions != "rotary":
            return Layout(attend, None, cache)
        theta = (local and architecture.local_rope_theta) or architecture.rope_theta
        exponents = torch.arange(0, architecture.head_width, 2, device=x.device) / architecture.head_width
        angles = on_device[..., None, None] * (1 / theta**exponents)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return Layout(attend, (torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)), cache)

    def biased(self, bias: Tensor) -> "Layout":
        """With `bias` added to the scores."""
        assert isinstance(self.attend, Masked), "FlashAttention takes no bias"
        return replace(self, attend=replace(self.attend, mask=self.attend.mask + bias))

    def rotate(self, x: Tensor) -> Tensor:
        """Rotary positions (Su et al., 2021), pairing each channel with the one half a head away."""
        if self.rotation is None:
            return x
        cos, sin = self.rotation
        return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, self.head_width = architecture.width, architecture.head_width
        bias = architecture.bias if architecture.qkv_bias is None else architecture.qkv_bias
        self.query = nn.Linear(width, architecture.heads * self.head_width, bias)
        self.key = nn.Linear(width, architecture.kv_heads * self.head_width, bias)
        self.value = nn.Linear(width, architecture.kv_heads * self.head_width, bias)
        self.out = nn.Linear(architecture.heads * self.head_width, width, architecture.bias and bias)
        norm = RMSNorm if architecture.qk_norm else nn.Identity
        self.query_norm = norm(self.head_width, architecture.norm_eps)
        self.key_norm = norm(self.head_width, architecture.norm_eps)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        query, cache, source = layout.rotate(self.query_norm(self._heads(self.query(x)))), layout.cache, layout.source
        if source is None:
            key, value = self._keys_and_values(x, layout)
            key, value = cache.extend(self, key, value) if cache else (key, value)
        elif cache:
            key, value = cache.of_source(self, lambda: self._keys_and_values(source, layout))
        else:
            key, value = self._keys_and_values(source, layout)
        output: Tensor = self.out(layout.attend(query, key, value).flatten(2))
        return output

    def _keys_and_values(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        return layout.rotate(self.key_norm(self._heads(self.key(x)))), self._heads(self.value(x))

    def _heads(self, x: Tensor) -> Tensor:
        return x.view(*x.shape[:-1], -1, self.head_width)

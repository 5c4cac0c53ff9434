"""Causal self-attention over packed documents."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pfm_core.models.architecture import Architecture


class KVCache:
    """Every layer's keys and values for the tokens read so far, up to `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self._layers: dict[nn.Module, Tensor] = {}

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, new, width = key.shape
        if layer not in self._layers:
            self._layers[layer] = key.new_empty(2, batch, heads, self.capacity, width)
        keys, values = self._layers[layer][..., : self.length + new, :]
        keys[:, :, self.length :], values[:, :, self.length :] = key, value
        return keys, values


@dataclass(frozen=True)
class Layout:
    """Where the tokens of a batch stand, worked out once for all layers."""

    mask: Tensor  # [batch, 1, new, seen], added to the scores
    rotation: tuple[Tensor, Tensor] | None  # cosines and signed sines, [batch, new, 1, head_width]
    cache: KVCache | None

    @staticmethod
    def of(positions: Tensor, architecture: Architecture, dtype: torch.dtype, cache: KVCache | None) -> "Layout":
        past = cache.length if cache else 0
        seen = torch.arange(past + positions.shape[1], device=positions.device)
        distance = seen[past:, None] - seen
        # A token at position p sees itself and the p tokens before it, which is exactly its document.
        hidden = (distance < 0) | (distance > positions[:, None, :, None])
        mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
        if architecture.positions != "rotary":
            return Layout(mask, None, cache)
        exponents = torch.arange(0, architecture.head_width, 2, device=positions.device) / architecture.head_width
        angles = positions[..., None, None] * (1 / architecture.rope_theta**exponents)
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return Layout(mask, (torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)), cache)

    def rotate(self, x: Tensor) -> Tensor:
        """Rotary positions (Su et al., 2021), pairing each channel with the one half a head away."""
        if self.rotation is None:
            return x
        cos, sin = self.rotation
        return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


class Attention(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, bias, self.head_width = architecture.width, architecture.bias, architecture.head_width
        self.query = nn.Linear(width, architecture.heads * self.head_width, bias)
        self.key = nn.Linear(width, architecture.kv_heads * self.head_width, bias)
        self.value = nn.Linear(width, architecture.kv_heads * self.head_width, bias)
        self.out = nn.Linear(architecture.heads * self.head_width, width, bias)
        norm = nn.RMSNorm if architecture.qk_norm else nn.Identity
        self.query_norm = norm(self.head_width, architecture.norm_eps)
        self.key_norm = norm(self.head_width, architecture.norm_eps)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        heads = (-1, self.head_width)
        query = layout.rotate(self.query_norm(self.query(x).unflatten(-1, heads))).transpose(1, 2)
        key = layout.rotate(self.key_norm(self.key(x).unflatten(-1, heads))).transpose(1, 2)
        value = self.value(x).unflatten(-1, heads).transpose(1, 2)  # [batch, heads, length, head_width]
        if layout.cache:
            key, value = layout.cache.extend(self, key, value)
        grouped = key.shape[1] != query.shape[1]
        mixed = F.scaled_dot_product_attention(query, key, value, layout.mask, enable_gqa=grouped)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output

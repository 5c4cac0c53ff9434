"""Causal self-attention over packed documents."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import varlen

from pfm_core.devices import send
from pfm_core.models.architecture import Architecture
from pfm_core.models.norm import RMSNorm

_CPU_QUERIES = 128  # at a time, which spares a CPU most of the scores above the diagonal


class KVCache:
    """Every layer's keys and values for the tokens read so far, up to `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self._layers: dict[nn.Module, Tensor] = {}

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        batch, new, heads, width = key.shape
        if layer not in self._layers:
            self._layers[layer] = key.new_empty(2, batch, heads, self.capacity, width).transpose(2, 3)
        keys, values = self._layers[layer][:, :, : self.length + new]
        keys[:, self.length :], values[:, self.length :] = key, value
        return keys, values


@dataclass(frozen=True)
class Masked:
    """Attention by a mask: the reference, and the way of CPUs and of generation."""

    mask: Tensor  # [batch, 1, new, seen], added to the scores

    @staticmethod
    def of(positions: Tensor, past: int, dtype: torch.dtype) -> "Masked":
        seen = torch.arange(past + positions.shape[1], device=positions.device)
        distance = seen[past:, None] - seen
        # A token at position p sees itself and the p tokens before it, which is exactly its document.
        hidden = (distance < 0) | (distance > positions[:, None, :, None])
        return Masked(torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))  # [batch, heads, length, width]
        size = _CPU_QUERIES if query.is_cpu else query.shape[2]
        seen, parts = key.shape[2] - query.shape[2], []
        for some, mask in zip(query.split(size, 2), self.mask.split(size, 2), strict=True):
            seen += some.shape[2]
            parts.append(_attend(some, key[:, :, :seen], value[:, :, :seen], mask[..., :seen]).transpose(1, 2))
        return torch.cat(parts, 1)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    grouped = key.shape[1] != query.shape[1]
    if not (query.is_cpu and query.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped)
    # In bf16 on a CPU, the fused kernel takes three times as long as these products.
    key, value = _for_each_head(key, query, 1), _for_each_head(value, query, 1)
    scores: Tensor = (query * query.shape[-1] ** -0.5) @ key.mT + mask
    return scores.softmax(-1) @ value


def _for_each_head(grouped: Tensor, query: Tensor, axis: int) -> Tensor:
    copies = query.shape[axis] // grouped.shape[axis]
    return grouped.repeat_interleave(copies, axis) if copies > 1 else grouped


@dataclass(frozen=True)
class Varlen:
    """FlashAttention over each document alone, which computes no score between two documents."""

    bounds: Tensor  # where each document begins in the flattened batch, and where the last one ends

    @staticmethod
    def of(positions: Tensor, device: torch.device) -> "Varlen":
        """`positions` is on the host, where counting the documents makes nothing wait."""
        starts = F.pad(positions.flatten(), (0, 1)).eq(0).nonzero().flatten()
        bounds = send(starts.int(), device)
        torch._dynamo.maybe_mark_dynamic(bounds, 0)
        return Varlen(bounds)

    @staticmethod
    def suits(x: Tensor, head_width: int) -> bool:
        return x.is_cuda and x.dtype == torch.bfloat16 and head_width % 8 == 0 and head_width <= 256

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shape, longest = query.shape, query.shape[1]
        query, key, value = (_for_each_head(each, query, 2).flatten(0, 1) for each in (query, key, value))
        mixed = varlen.varlen_attn(query, key, value, self.bounds, self.bounds, longest, longest, window_size=(-1, 0))
        return cast(Tensor, mixed).view(shape)


@dataclass(frozen=True)
class Layout:
    """Where the tokens of a batch stand, worked out once for all layers."""

    attend: Masked | Varlen  # takes and gives [batch, length, heads, head_width]
    rotation: tuple[Tensor, Tensor] | None  # cosines and signed sines, [batch, new, 1, head_width]
    cache: KVCache | None

    @staticmethod
    def of(x: Tensor, positions: Tensor, architecture: Architecture, cache: KVCache | None) -> "Layout":
        on_device = send(positions, x.device)
        attend: Masked | Varlen
        if not cache and Varlen.suits(x, architecture.head_width):
            attend = Varlen.of(positions.expand(x.shape[:2]), x.device)
        else:
            attend = Masked.of(on_device, cache.length if cache else 0, x.dtype)
        if architecture.positions != "rotary":
            return Layout(attend, None, cache)
        exponents = torch.arange(0, architecture.head_width, 2, device=x.device) / architecture.head_width
        angles = on_device[..., None, None] * (1 / architecture.rope_theta**exponents)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return Layout(attend, (torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)), cache)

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
        norm = RMSNorm if architecture.qk_norm else nn.Identity
        self.query_norm = norm(self.head_width, architecture.norm_eps)
        self.key_norm = norm(self.head_width, architecture.norm_eps)

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        heads = (-1, self.head_width)
        query = layout.rotate(self.query_norm(self.query(x).unflatten(-1, heads)))
        key = layout.rotate(self.key_norm(self.key(x).unflatten(-1, heads)))
        value = self.value(x).unflatten(-1, heads)
        if layout.cache:
            key, value = layout.cache.extend(self, key, value)
        output: Tensor = self.out(layout.attend(query, key, value).flatten(2))
        return output

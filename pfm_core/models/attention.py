"""Attention over packed documents."""

from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import varlen

from pfm_core.devices import send
from pfm_core.models.architecture import Architecture
from pfm_core.models.cache import KVCache
from pfm_core.models.norm import RMSNorm

_CPU_QUERIES = 128  # at a time, which spares a CPU most of the scores above the diagonal


def distances(new: int, past: int, device: torch.device) -> Tensor:
    """[new, seen]: how far each query stands after each key."""
    seen = torch.arange(past + new, device=device)
    return seen[past:, None] - seen


def unseen(positions: Tensor, past: int, causal: bool, window: int | None) -> Tensor:
    """[batch, 1, new, seen]: the keys that each query must not attend to."""
    distance = distances(positions.shape[1], past, positions.device)
    earlier = distance > positions[:, None, :, None]  # than its document, which has p tokens before position p
    hidden = earlier | (distance < 0 if causal else earlier.mT)
    return hidden if window is None else hidden | (distance.abs() > window)


@dataclass(frozen=True)
class Masked:
    """Attention by a mask: the reference, and the way of CPUs and of generation."""

    mask: Tensor  # [batch, 1 or heads, new, seen], added to the scores
    causal: bool = False  # whether it is known to hide all later keys

    @staticmethod
    def of(hidden: Tensor, dtype: torch.dtype, causal: bool = False) -> "Masked":
        return Masked(torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf), causal)

    @staticmethod
    def across(queries: Tensor, keys: Tensor, dtype: torch.dtype) -> "Masked":
        """From each document of a row to the one at its place in another. Takes the positions of both."""
        ours, theirs = (positions[:, 1:].eq(0).cumsum(1) for positions in (queries, keys))
        hidden = F.pad(ours, (1, 0))[:, None, :, None] != F.pad(theirs, (1, 0))[:, None, None]
        return Masked.of(hidden & ~hidden.all(-1, keepdim=True), dtype)  # padding may have no counterpart

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))  # [batch, heads, length, width]
        if not (self.causal and query.is_cpu and query.shape[2] > _CPU_QUERIES):
            return _attend(query, key, value, self.mask).transpose(1, 2)
        seen, parts = key.shape[2] - query.shape[2], []
        for some, mask in zip(query.split(_CPU_QUERIES, 2), self.mask.split(_CPU_QUERIES, 2), strict=True):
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
    reach: tuple[int, int]  # backward and forward, with -1 for no limit

    @staticmethod
    def of(positions: Tensor, device: torch.device, causal: bool, window: int | None) -> "Varlen":
        """`positions` is on the host, where counting the documents makes nothing wait."""
        starts = F.pad(positions.flatten(), (0, 1)).eq(0).nonzero().flatten()
        bounds = send(starts.int(), device)
        torch._dynamo.maybe_mark_dynamic(bounds, 0)
        far = -1 if window is None else window
        return Varlen(bounds, (far, 0 if causal else far))

    @staticmethod
    def suits(x: Tensor, head_width: int) -> bool:
        return x.is_cuda and x.dtype == torch.bfloat16 and head_width % 8 == 0 and head_width <= 256

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shape, longest = query.shape, query.shape[1]
        query, key, value = (_for_each_head(each, query, 2).flatten(0, 1) for each in (query, key, value))
        bounds = (self.bounds, self.bounds, longest, longest)
        mixed = varlen.varlen_attn(query, key, value, *bounds, window_size=self.reach)
        return cast(Tensor, mixed).view(shape)


@dataclass(frozen=True)
class Layout:
    """Where the tokens of a batch stand, worked out once for all layers."""

    attend: Masked | Varlen  # takes and gives [batch, length, heads, head_width]
    rotation: tuple[Tensor, Tensor] | None = None  # cosines and signed sines, [batch, new, 1, head_width]
    cache: KVCache | None = None
    source: Tensor | None = None  # what keys and values are made from, if not from the queries' states

    @staticmethod
    def of(x: Tensor, positions: Tensor, architecture: Architecture, cache: KVCache | None, local: bool) -> "Layout":
        on_device, causal, window = send(positions, x.device), architecture.causal, architecture.window
        window = window if local else None
        attend: Masked | Varlen
        if cache:
            attend = Masked.of(cache.unseen(x.shape[1], window, x.device), x.dtype, causal)
        elif architecture.positions != "buckets" and Varlen.suits(x, architecture.head_width):
            attend = Varlen.of(positions.expand(x.shape[:2]), x.device, causal, window)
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

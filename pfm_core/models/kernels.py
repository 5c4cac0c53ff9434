"""Ways to keep attention within documents. Each takes and gives [batch, length, heads, head_width]."""

import itertools
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen

from pfm_core.devices import send
from pfm_core.shards.packing import Array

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
class Runs:
    """Stretches of rising positions. One that begins at p > 0 is a branch, and also sees its document's first p."""

    queries: Array  # where each begins in the flattened batch, and where the last one ends
    keys: Array  # likewise among the keys
    gathered: Array | None  # the token that each key is, if there are branches

    @staticmethod
    def of(positions: Array) -> "Runs":
        bounds = np.flatnonzero(np.diff(positions, prepend=-2, append=-2) != 1)
        if not (shared := positions[bounds[:-1]]).any():
            return Runs(bounds, bounds, None)
        roots = np.maximum.accumulate(np.where(shared, 0, bounds[:-1]))
        spans = zip(roots, shared, itertools.pairwise(bounds), strict=True)
        gathered = np.concatenate([np.r_[root : root + length, slice(*own)] for root, length, own in spans])
        return Runs(bounds, bounds + np.cumsum([0, *shared]), gathered)

    def index(self, device: torch.device) -> Tensor | None:
        return None if self.gathered is None else send(torch.from_numpy(self.gathered), device)


@dataclass(frozen=True)
class Parts:
    """One long causal row, a few runs at a time, each part under a small mask of its own."""

    masks: list[Masked]
    gathered: Tensor | None

    @staticmethod
    def of(positions: Array, x: Tensor, window: int | None) -> "Parts":
        runs, masks, first = Runs.of(positions), [], 0
        of_keys = positions if runs.gathered is None else positions[runs.gathered]
        owners = [np.repeat(np.arange(len(bounds) - 1), np.diff(bounds)) for bounds in (runs.queries, runs.keys)]
        for last in range(1, len(runs.queries)):
            if last + 1 == len(runs.queries) or runs.queries[last + 1] - runs.queries[first] > _CPU_QUERIES:
                new, seen = (slice(bounds[first], bounds[last]) for bounds in (runs.queries, runs.keys))
                distance = positions[new, None] - of_keys[seen]
                hidden = (owners[0][new, None] != owners[1][seen]) | (distance < 0) | (distance > (window or np.inf))
                masks.append(Masked.of(send(torch.from_numpy(hidden[None, None]), x.device), x.dtype, causal=True))
                first = last
        return Parts(masks, runs.index(x.device))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.gathered is not None:
            key, value = key.index_select(1, self.gathered), value.index_select(1, self.gathered)
        new, seen = ([each.mask.shape[axis] for each in self.masks] for axis in (2, 3))
        parts = zip(self.masks, query.split(new, 1), key.split(seen, 1), value.split(seen, 1), strict=True)
        return torch.cat([attend(*part) for attend, *part in parts], 1)


@dataclass(frozen=True)
class Varlen:
    """FlashAttention over each run alone, which computes no score between two documents."""

    queries: Tensor  # as in `Runs`
    keys: Tensor
    gathered: Tensor | None
    longest: int  # no run has more keys
    reach: tuple[int, int]  # backward and forward, with -1 for no limit

    @staticmethod
    def of(positions: Array, device: torch.device, longest: int, causal: bool, window: int | None) -> "Varlen":
        runs, far = Runs.of(positions), -1 if window is None else window
        queries, keys = (send(torch.from_numpy(each).int(), device) for each in (runs.queries, runs.keys))
        for each in (queries, keys):
            torch._dynamo.maybe_mark_dynamic(each, 0)
        return Varlen(queries, keys, runs.index(device), longest, (far, 0 if causal else far))

    @staticmethod
    def suits(x: Tensor, head_width: int) -> bool:
        return x.is_cuda and x.dtype == torch.bfloat16 and head_width % 8 == 0 and head_width <= 256

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Where a run has more keys than queries, the kernel aligns their ends."""
        shape = query.shape
        if self.gathered is not None:
            key, value = key.index_select(1, self.gathered), value.index_select(1, self.gathered)
        query, key, value = (_for_each_head(each, query, 2).flatten(0, 1) for each in (query, key, value))
        bounds = (self.queries, self.keys, self.longest, self.longest)
        return cast(Tensor, varlen.varlen_attn(query, key, value, *bounds, window_size=self.reach)).view(shape)

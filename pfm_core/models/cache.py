"""The keys and values of the tokens that a decoder has read."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from pfm_core.devices import send
from pfm_core.shards.packing import Array


class KVCache:
    """Each row has `capacity` slots. A token is seen from the slots after it up to its end, so a row can hold a tree.

    Fill in `positions` and `ends` before the model reads the tokens in those slots.
    """

    def __init__(self, rows: int, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.positions, self.ends = np.zeros((rows, capacity), int), np.zeros((rows, capacity), int)
        self._layers: dict[nn.Module, Tensor] = {}  # [2, rows, heads, capacity, width]
        self._sources: dict[nn.Module, Tensor] = {}

    def unseen(self, new: int, window: int | None, device: torch.device) -> Tensor:
        """[rows, 1, new, seen]: the keys that each new token must not attend to."""
        slots = torch.arange(seen := self.length + new, device=device)
        ends, positions = (send(torch.from_numpy(each[:, None, :seen]), device) for each in (self.ends, self.positions))
        hidden = (slots[-new:, None] < slots) | (slots[-new:, None] >= ends[:, :, None])
        return hidden if window is None else hidden | (positions[..., -new:, None] - positions[:, :, None] > window)

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the new ones and gives all, as [rows, tokens, heads, width]."""
        keys, values = self._room(layer, key.transpose(1, 2)).transpose(2, 3)[:, :, : self.length + key.shape[1]]
        keys[:, self.length :], values[:, self.length :] = key, value
        return keys, values

    def of_source(self, layer: nn.Module, make: Callable[[], tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """The keys and values of an encoder's states, which never change."""
        if layer not in self._sources:
            self._sources[layer] = torch.stack([each.transpose(1, 2) for each in make()])
        keys, values = self._sources[layer].transpose(2, 3)
        return keys, values

    def copy(self, source: "KVCache", slots: Array, row: int, start: int) -> None:
        """Put those `slots` of the only row in `source` into a row of this cache, from `start` on."""
        for layer, stored in source._layers.items():
            chosen = stored[:, 0].index_select(2, send(torch.from_numpy(slots), stored.device))
            self._room(layer, chosen)[:, row, :, start : start + len(slots)] = chosen

    def keep_rows(self, rows: list[int]) -> None:
        self.positions, self.ends = self.positions[rows], self.ends[rows]
        for tensors in (self._layers, self._sources):
            for layer in tensors:
                tensors[layer] = tensors[layer][:, rows]

    def follow(self, parents: Tensor) -> None:
        """Give each row the tokens of its parent row, which has the same source."""
        for stored in self._layers.values():
            stored[..., : self.length, :] = stored[:, parents, :, : self.length]

    def _room(self, layer: nn.Module, like: Tensor) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = like.new_zeros(2, len(self.ends), like.shape[1], self.capacity, like.shape[3])
        return self._layers[layer]

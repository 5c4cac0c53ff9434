"""Have a decoder read many texts, and what they begin with only once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pfm_core.models.cache import KVCache
from pfm_core.models.transformer import Transformer
from pfm_core.shards.packing import Array

_NEW_TOKENS = {"cpu": 512, "cuda": 4096}  # at a time; all attend to each other, if only to be masked


@dataclass(frozen=True)
class Branches:
    """Some of the texts, which hold until the next are asked for."""

    paths: dict[int, Array]  # by a text's index, the slots of its tokens
    states: Tensor  # by slot
    cache: KVCache


def _common(one: Array, other: Array) -> int:
    shorter = min(len(one), len(other))
    return int(np.append(one[:shorter] != other[:shorter], True).argmax())


def walk(model: Transformer, texts: Sequence[Sequence[int]]) -> Iterator[Branches]:
    """Goes through the texts' prefix tree depth first. The cache keeps the path from the root to where it has got."""
    budget = _NEW_TOKENS[model.device.type]
    cache = KVCache(1, min(max(map(len, texts)) + budget, sum(map(len, texts))))
    waiting = sorted(range(len(texts)), key=lambda index: list(texts[index]), reverse=True)
    last, path, states = np.zeros(0, int), np.zeros(0, int), model.embedding.weight.new_zeros(0)
    while waiting:
        path = path[: _common(last, np.asarray(texts[waiting[-1]]))]
        in_place = _common(path, np.arange(len(path)))
        cache.copy(cache, path[in_place:], 0, in_place)
        states, cache.length, path = states[model.tensor(path)], len(path), np.arange(len(path))

        new, paths = list[int](), dict[int, Array]()
        while waiting:
            shared = _common(last, text := np.asarray(texts[waiting[-1]]))
            if new and shared < len(text) and len(new) + len(text) - shared > budget:
                break
            end = cache.length + len(new) + len(text) - shared
            last, path = text, np.concatenate([path[:shared], np.arange(cache.length + len(new), end)])
            cache.positions[0, path], cache.ends[0, path] = np.arange(len(path)), end
            paths[waiting.pop()] = path
            new += text[shared:].tolist()
        positions = torch.from_numpy(cache.positions[:, cache.length :][:, : len(new)])
        states = torch.cat([states, model.states(model.tensor(np.array([new])), positions, cache)[0]])
        yield Branches(paths, states, cache)

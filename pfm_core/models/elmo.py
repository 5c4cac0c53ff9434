"""ELMo (Peters et al., 2018): words read as characters, an LSTM in each direction, and a mix of their layers."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pfm_core.models.architecture import Architecture
from pfm_core.models.lstm import ProjectedLSTM
from pfm_core.models.model import Model
from pfm_core.shards.packing import Array, Rows
from pfm_tokenizers import Tokenizer

_LONGEST_WORD, _CHARACTER_WIDTH = 50, 16
_FILTERS = {1: 32, 2: 32, 3: 64, 4: 128, 5: 256, 6: 512, 7: 1024}  # by their span, for a width of 512
_BLANK, _BEGIN, _END = 256, 257, 258  # after the bytes


def _spell(words: Sequence[str]) -> Array:
    spelt = np.full((len(words), _LONGEST_WORD + max(_FILTERS)), _BLANK, np.int16)
    for row, word in zip(spelt, words, strict=True):
        characters = [_BEGIN, *word.encode()[: _LONGEST_WORD - 2], _END]
        row[: len(characters)] = characters
    return spelt


class Highway(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        changed, gate = super().forward(x).chunk(2, -1)
        return torch.lerp(x, changed.relu(), (gate - 2).sigmoid())  # at first, it mostly passes its input on


class Elmo(Model):
    def __init__(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        super().__init__(architecture, tokenizer)
        width, layers = architecture.width, architecture.layers
        counts = {span: math.ceil(count * min(width, 512) / 512) for span, count in _FILTERS.items()}
        self.embedding = nn.Embedding(_END + 1, _CHARACTER_WIDTH)
        self.filters = nn.ModuleList(nn.Linear(span * _CHARACTER_WIDTH, count) for span, count in counts.items())
        inner = sum(counts.values())
        self.highways = nn.Sequential(Highway(inner, 2 * inner), Highway(inner, 2 * inner), nn.Linear(inner, width))
        self.onward, self.backward = (
            nn.ModuleList(ProjectedLSTM(width, architecture.mlp_width) for _ in range(layers)) for _ in range(2)
        )
        # A task learns the softmax weights of the layers, and last the logarithm of their common scale.
        self.mix = nn.Parameter(torch.zeros(layers + 2)) if architecture.labels else None
        self.add_head(2 * width if architecture.labels else width)
        self._new_words: dict[str, int] = {}

    @functools.cached_property
    def _spellings(self) -> Array:
        return _spell(self.tokenizer.tokens)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """A word outside the vocabulary gets an id beyond it, and so is read as it is spelt."""
        ids = self._new_words = self._new_words or {word: index for index, word in enumerate(self.tokenizer.tokens)}
        known = len(ids)
        found = [[ids.setdefault(word, len(ids)) for word in self.tokenizer.words(text)] for text in texts]
        self._spellings = np.concatenate([self._spellings, _spell(list(ids)[known:])])
        return found

    def decode(self, ids: Sequence[int]) -> str:
        words = list(self._new_words) or self.tokenizer.tokens
        return " ".join(words[index] for index in ids)

    def word_vectors(self, ids: Array) -> Tensor:
        spelt = self._spellings[ids]
        characters = self.embedding(self.tensor(spelt[:, : (spelt != _BLANK).sum(1).max() + max(_FILTERS)]))
        found = [
            filters(characters.unfold(1, span, 1).flatten(2)).max(1).values
            for span, filters in zip(_FILTERS, self.filters, strict=True)
        ]
        vectors: Tensor = self.highways(torch.cat(found, -1).relu())
        return vectors

    def directions(self, rows: Rows) -> tuple[list[Tensor], list[Tensor]]:
        """Reading onward and backward: the words' vectors and each layer's states, all [rows * length, width]."""
        distinct, which = np.unique(rows.ids.ravel(), return_inverse=True)
        words = self.word_vectors(distinct).index_select(0, self.tensor(which))
        positions, documents = rows.positions().ravel(), rows.starts.ravel().cumsum() - 1
        lengths = np.bincount(documents)[documents]
        sizes = np.bincount(positions).tolist()

        def read(lstms: nn.ModuleList, times: Array) -> list[Tensor]:
            order = np.lexsort((documents, -lengths, times))  # of a `PackedSequence`
            layers = [words.index_select(0, self.tensor(order))]
            for depth, lstm in enumerate(lstms):
                layers.append(lstm(layers[-1], sizes) + (layers[-1] if depth else 0))
            return [layer.index_select(0, self.tensor(order.argsort())) for layer in layers]

        return read(self.onward, positions), read(self.backward, lengths - 1 - positions)

    def read(self, rows: Rows) -> Tensor:
        """The mix of the layers, [rows * length, 2 * width]. Until a task learns one, they count alike."""
        layers = torch.stack([torch.cat(pair, -1) for pair in zip(*self.directions(rows), strict=True)], -1)
        return layers.mean(-1) if self.mix is None else layers @ self.mix[:-1].softmax(0) * self.mix[-1].exp()

    def forward(self, ids: Tensor) -> Tensor:
        """A task's logits, or the mix [batch, length, 2 * width]."""
        if self.architecture.labels:
            return super().forward(ids)
        return self.read(Rows.of(ids.cpu().numpy())).view(*ids.shape, -1)

"""The logits of the next token for a batch of texts that are being written, in the way that suits each network."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pfm_core.inference.prefixes import walk
from pfm_core.models.attention import Layout
from pfm_core.models.cache import KVCache
from pfm_core.models.encoder_decoder import EncoderDecoder
from pfm_core.models.kernels import Masked
from pfm_core.models.model import Model
from pfm_core.models.shallow import Counted
from pfm_core.models.transformer import Transformer
from pfm_core.shards.packing import Reading, Rows, pack

Written = Mapping[int, list[int]]  # the new tokens of each text that is not finished, by its prompt's index


class Reader:
    """Reads the end of each text again for every token."""

    def __init__(self, model: Model, prompts: Sequence[Sequence[int]], budget: int) -> None:
        self.model, self.prompts, self.budget = model, prompts, budget

    @staticmethod
    def of(model: Model, prompts: Sequence[Sequence[int]], budget: int) -> "Reader":
        """For up to `budget` new tokens."""
        kinds = {EncoderDecoder: Translating, Transformer: _Caching, Counted: _Counting}
        return kinds.get(type(model), Reader)(model, prompts, budget)

    def __call__(self, written: Written) -> Tensor:
        context = self.model.architecture.context
        texts = [[*self.prompts[index], *new][-context:] for index, new in written.items()]
        rows = pack([Reading(text, [0]) for text in texts])
        logits: Tensor = self.model.head(self.model.scored(rows)[0][self.model.tensor(rows.in_order())])
        return logits


class _Counting(Reader):
    model: Counted

    def __call__(self, written: Written) -> Tensor:
        texts = ([self.model.tokenizer.bos_id, *self.prompts[index], *new] for index, new in written.items())
        return torch.from_numpy(np.array([self.model.grams.following(text) for text in texts]))


class _Caching(Reader):
    """A text that outgrows the context is read on from its latter half."""

    model: Transformer
    across: Layout | None = None

    def __init__(self, model: Model, prompts: Sequence[Sequence[int]], budget: int) -> None:
        super().__init__(model, prompts, budget)
        self.rows, self.forgotten = list[int](), [0] * len(prompts)  # each row's prompt; tokens that are out of reach

    def __call__(self, written: Written) -> Tensor:
        context, outgrown = self.model.architecture.context, False
        for index, new in written.items():
            if (length := len(self.prompts[index]) + len(new)) - self.forgotten[index] > context and not self.across:
                self.forgotten[index], outgrown = length - (context + 1) // 2, True
        logits: Tensor = self.model.head(self._step(written) if self.rows and not outgrown else self._begin(written))
        return logits

    def _begin(self, written: Written) -> Tensor:
        """The rows end at the same slot."""
        self.rows = list(written)
        texts = [[*self.prompts[index], *new][self.forgotten[index] :] for index, new in written.items()]
        longest, lasts = max(map(len, texts)), {}
        self.cache = cache = KVCache(len(texts), longest + min(self.budget, self.model.architecture.context))
        for branches in walk(self.model, texts):
            for row, path in branches.paths.items():
                cache.copy(branches.cache, path, row, first := longest - len(path))
                cache.positions[row, first:], cache.ends[row, first:] = (
                    np.arange(cache.capacity - first),
                    cache.capacity,
                )
                lasts[row] = branches.states[path[-1]].clone()
        cache.length = longest
        return torch.stack([lasts[row] for row in range(len(texts))])

    def _step(self, written: Written) -> Tensor:
        # Dropping rows copies the cache, so the finished ones idle for a while.
        if len(written) <= 0.75 * len(self.rows):
            self.keep([row for row, index in enumerate(self.rows) if index in written])
        states = self.read([written.get(index, [0])[-1] for index in self.rows])
        return states[[row for row, index in enumerate(self.rows) if index in written]]

    def keep(self, rows: list[int]) -> None:
        self.rows = [self.rows[row] for row in rows]
        self.cache.keep_rows(rows)

    def read(self, ids: list[int]) -> Tensor:
        positions = self.cache.positions[:, self.cache.length, None].clip(max=self.model.architecture.context - 1)
        tokens = self.model.tensor(np.array(ids)[:, None])
        return self.model.states(tokens, torch.from_numpy(positions), self.cache, across=self.across)[:, 0]


class Translating(_Caching):
    """The prompts go to an encoder."""

    model: EncoderDecoder

    def _begin(self, written: Written) -> Tensor:
        self.rows, self.cache = list(written), KVCache(len(written), self.budget)
        self.cache.positions[:], self.cache.ends[:] = np.arange(self.budget), self.budget
        lengths = np.array([len(self.prompts[index]) for index in written])
        is_text = np.arange(lengths.max()) < lengths[:, None]
        source = Rows.of(np.zeros(is_text.shape, int))
        source.ids[is_text] = np.concatenate([self.prompts[index] for index in written])
        starts = Rows.of(np.full((len(written), 1), self.model.start_id))
        self.across = self.model.across(replace(source, starts=source.starts | ~is_text), starts, self.cache)
        return self.read(starts.ids[:, 0].tolist())

    def keep(self, rows: list[int]) -> None:
        super().keep(rows)
        assert self.across and isinstance(self.across.attend, Masked)
        self.across = replace(self.across, attend=Masked(self.across.attend.mask[rows]))

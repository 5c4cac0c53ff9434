"""A batch's stretches of documents, end to end; and what is done to each of them at once."""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pfm_core.shards.packing import IGNORE, Array, Rows
from pfm_tokenizers import Tokenizer


def _scrambled(numbers: Array) -> Array:
    """SplitMix64."""
    numbers = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    numbers = (numbers ^ numbers >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ numbers >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(numbers ^ numbers >> np.uint64(31))


def sums_before(values: Array, groups: Array) -> Array:
    """For each value, the sum of those before it in its group. `groups` is sorted."""
    sums = values.cumsum() - values
    return np.asarray(sums - sums[groups.searchsorted(groups)])


def shuffled(groups: Array, luck: Array) -> Array:
    """The order by group, and within one by `luck`, which is below 1."""
    return np.asarray((groups.astype(np.int64) << 32 | (luck * 2**32).astype(np.int64)).argsort(kind="stable"))


def ranges(starts: Array, lengths: Array) -> Array:
    """The indices in all of these ranges."""
    return np.asarray(np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum()))


@dataclass(frozen=True)
class Passages:
    ids: Array  # [tokens]
    keys: Array  # [tokens]
    lengths: Array  # [passages]
    rows: Array  # [passages], sorted
    seconds: Array  # [passages]: the length of the second text in a pair, or 0

    @staticmethod
    def of(tokens: Array, places: Sequence[int], seed: int) -> "Passages":
        """`tokens` has a sequence for each place, in which whatever is no text is negative."""
        is_text = tokens >= 0
        is_first = is_text & ~np.pad(is_text, ((0, 0), (1, 0)))[:, :-1]
        origins = _scrambled(_scrambled(np.array([seed], np.uint64)) ^ np.array(places, np.uint64))
        keys = origins[:, None] + np.arange(tokens.shape[1], dtype=np.uint64)
        lengths = np.diff(np.flatnonzero(is_first[is_text]), append=is_text.sum())
        return Passages(tokens[is_text], keys[is_text], lengths, is_first.nonzero()[0], np.zeros_like(lengths))

    @functools.cached_property
    def starts(self) -> Array:
        return np.asarray(self.lengths.cumsum() - self.lengths)

    @functools.cached_property
    def owners(self) -> Array:
        """Each token's passage."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @functools.cached_property
    def offsets(self) -> Array:
        """Each token's place in its passage."""
        return np.asarray(np.arange(len(self.ids)) - self.starts[self.owners])

    def luck(self, purpose: str, at: Array | slice = slice(None)) -> Array:
        """A number from 0 to 1 for each token, or for those `at` some indices."""
        mixed = _scrambled(_scrambled(self.keys[at]) ^ np.uint64(zlib.crc32(purpose.encode())))
        return np.asarray((mixed >> np.uint64(11)) / 2**53)

    def take(self, indices: Array) -> "Passages":
        """With these tokens, which are in the order of their passages."""
        lengths = np.bincount(self.owners[indices], minlength=len(self.lengths))
        return replace(self, ids=self.ids[indices], keys=self.keys[indices], lengths=lengths)

    def spans(self, begins: Array | None, chances: Array, rate: float) -> tuple[Array, Array]:
        """The starts and lengths of spans that don't overlap, and hold `rate` of each passage's tokens on average.

        A span has k units with the chance `chances[k]`. A unit is a token, or runs from one of `begins` to the next.
        Each passage is cut into such spans, of which that share is taken.
        """
        firsts = np.arange(len(self.ids)) if begins is None else np.flatnonzero(begins)
        owners, edges = self.owners[firsts], np.append(firsts, len(self.ids))
        sizes = (chances.cumsum()[:-1] / chances.sum()).searchsorted(self.luck("size", firsts), side="right")
        units, limits = owners.searchsorted(owners) + sums_before(sizes, owners), owners.searchsorted(owners, "right")
        inside = np.flatnonzero(units < limits)
        inside = inside[shuffled(owners[inside], self.luck("turn", firsts[inside]))]
        owners = owners[inside]
        wanted = rate * np.bincount(owners) - self.luck("rounding", self.starts)
        taken = inside[np.arange(len(inside)) - owners.searchsorted(owners) < wanted[owners]]
        starts = edges[units[taken]]
        return starts, edges[np.minimum(units + sizes, limits)[taken]] - starts

    def framed(self, tokenizer: Tokenizer, targets: Array | bool = False, **extras: Array) -> Rows:
        """Rows in which each passage stands in the tokenizer's template.

        `targets` and `extras` have a value for each token. If `targets` is true, all of a row is its own target.
        """
        stops = self.starts + self.lengths
        bounds, is_pair = np.stack([self.starts, stops - self.seconds, stops], 1), self.seconds > 0
        frames = np.array([*tokenizer.frames[0], *tokenizer.frames[1]], int).reshape(-1, 3)
        added = np.where(is_pair, *(len(frame) for frame in tokenizer.frames[::-1]))
        places, ids, segments = frames[ranges(is_pair * len(tokenizer.frames[0]), added)].T
        at = bounds[np.repeat(np.arange(len(added)), added), places]

        is_second = np.arange(len(self.ids)) >= bounds[self.owners, 1]
        ids = np.insert(self.ids, at, ids)
        columns = {name: np.insert(column, at, IGNORE) for name, column in extras.items()}
        columns["segments"] = np.insert(is_second.astype(np.int32), at, segments)
        columns["targets"] = (
            np.where(targets, ids, IGNORE) if isinstance(targets, bool) else np.insert(targets, at, IGNORE)
        )
        return _laid_out(ids, self.lengths + added, self.rows, columns)


def _laid_out(ids: Array, lengths: Array, rows: Array, columns: dict[str, Array]) -> Rows:
    """Rows as long as the longest. One that has no passage is left out, unless it is the only one."""
    filled = np.bincount(np.unique(rows, return_inverse=True)[1], lengths, minlength=1)
    is_token = np.arange(max(1, filled.max())) < filled[:, None]

    def laid(column: Array, padding: int) -> Array:
        matrix = np.full(is_token.shape, padding, column.dtype)
        matrix[is_token] = column
        return matrix

    starts = np.zeros(len(ids), bool)
    starts[lengths.cumsum() - lengths] = True
    extras = {name: laid(column, 0 if name == "segments" else IGNORE) for name, column in columns.items()}
    return Rows(laid(ids, 0), laid(starts, True), extras.pop("targets"), extras)

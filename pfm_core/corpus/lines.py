"""A column of texts as one column of all their lines."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.corpus import characters
from pfm_core.corpus.characters import SPACE, UNSPACED, kind_of
from pfm_tokenizers.utf8 import GOLDEN, Array, buffers, decode, kernel


@dataclass(frozen=True)
class Lines:
    texts: pa.Array
    document: Array  # of each line
    documents: int
    separator: str
    hash: Array
    length: Array  # in characters
    words: Array  # between spaces; in a script without spaces, letters
    longest_word: Array
    sentences: Array

    @staticmethod
    def of(texts: pa.Array, separator: str = "\n") -> "Lines":
        split = pc.split_pattern(texts, separator)
        hashes, counts = _count(*buffers(split.values), characters.tables()[0])
        document = pc.list_parent_indices(split).to_numpy()
        return Lines(split.values, document, len(texts), separator, hashes, *counts.T)

    def total(self, values: Array) -> Array:
        """Each document's sum of a value for each line."""
        return np.bincount(self.document, values, self.documents)

    def share(self, marked: Array, among: Array) -> Array:
        return np.asarray(self.total(marked & among) / np.maximum(self.total(among), 1))

    def join(self, kept: Array, texts: pa.Array | None = None) -> pa.Array:
        """The documents again, from those of the lines, or of `texts` in their place, that are `kept`."""
        offsets = np.concatenate([[0], self.total(kept).cumsum()]).astype(np.int64)
        lists = pa.LargeListArray.from_arrays(offsets, (self.texts if texts is None else texts).filter(kept))
        return pc.binary_join(lists, pa.scalar(self.separator, pa.large_string()))


def matching(texts: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(texts, pattern))


def repeated(hashes: Array, document: Array) -> Array:
    """Which hashes occurred earlier in the same document."""
    again = np.ones(len(hashes), bool)
    again[np.unique(hashes + document.astype(np.uint64), return_index=True)[1]] = False
    return again


@kernel
def _count(data: Array, bounds: Array, kinds: Array) -> tuple[Array, Array]:
    hashes, counts = np.zeros(len(bounds) - 1, np.uint64), np.zeros((len(bounds) - 1, 4), np.int64)
    for row in range(len(hashes)):
        hashed, at = np.uint64(0), bounds[row]
        length = words = word = longest = sentences = 0
        closed = True  # no sentence is under way
        while at < bounds[row + 1]:
            code, at = decode(data, at)
            kind = kind_of(code, kinds)
            hashed = (hashed ^ hashed >> np.uint64(29) ^ np.uint64(code + 1)) * GOLDEN
            length += 1
            word = 0 if kind == SPACE else 1 if kind == UNSPACED else word + 1
            words += word == 1
            longest = max(longest, word)
            if word == 1 and closed:
                sentences, closed = sentences + 1, False
            closed |= code == 46 or code == 33 or code == 63 or code == 0x964  # . ! ? and the danda
        hashes[row] = hashed
        counts[row] = length, words, longest, sentences
    return hashes, counts

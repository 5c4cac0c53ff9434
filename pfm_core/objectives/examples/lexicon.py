"""Where words and sentences begin, told from token ids alone."""

import re

import numpy as np

from pfm_core.objectives.examples.passages import Passages
from pfm_core.shards.packing import Array
from pfm_tokenizers import Tokenizer

_LETTER = r"[\w\ufffd]"  # a token that is part of a character decodes to U+FFFD


class Lexicon:
    def __init__(self, tokenizer: Tokenizer) -> None:
        def table(pattern: str) -> Array:
            return np.array([bool(found) for found in map(re.compile(pattern).search, tokenizer.spellings)])

        self._opens_with_letter, self._ends_with_letter = table(rf"\A{_LETTER}"), table(rf"{_LETTER}\Z")
        self._stops, self._breaks = table(r"""[.!?؟।]["'”’)\]]*\Z"""), table(r"[\n。！？]")
        self._spaced, self._visible = table(r"\A\s"), table(r"\S")
        self.ordinary = np.setdiff1d(np.arange(tokenizer.vocab_size), list(tokenizer.specials.values()))

    def word_starts(self, passages: Passages) -> Array:
        goes_on = self._ends_with_letter[np.roll(passages.ids, 1)] & self._opens_with_letter[passages.ids]
        return np.asarray(~goes_on | (passages.offsets == 0))

    def sentence_starts(self, passages: Passages) -> Array:
        ids, before = passages.ids, np.roll(passages.ids, 1)
        begins = self._visible[ids] & (self._breaks[before] | (self._stops[before] & self._spaced[ids]))
        return np.asarray(begins | (passages.offsets == 0))

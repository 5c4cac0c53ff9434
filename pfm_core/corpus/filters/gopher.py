"""The signals of Gopher's quality and repetition rules (Rae et al., 2021)."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.corpus import characters
from pfm_core.corpus.filters.tokens import PUNCTUATION, WORD, split, token_hash
from pfm_core.corpus.lines import Lines, matching, repeated
from pfm_tokenizers.utf8 import GOLDEN, Array, buffers, kernel

_STOP_WORDS = np.array([*map(token_hash, ("the", "be", "to", "of", "and", "that", "have", "with"))], np.uint64)
_GRAMS = [*(f"top_{n}gram" for n in range(2, 5)), *(f"repeated_{n}grams" for n in range(5, 11))]


def measure(documents: pa.Table) -> dict[str, Array]:
    texts = documents["text"].combine_chunks()
    lines = Lines.of(texts)
    size = np.maximum(lines.total(lines.length + 1) - 1, 1)
    counts, grams = _count(*buffers(texts), characters.tables()[0], _STOP_WORDS)
    tokens, words, word_characters, alphabetic, stop_words = counts.T
    tokens = np.maximum(tokens, 1)
    hashes, dots, ellipses = (np.asarray(pc.count_substring_regex(texts, mark)) for mark in ("#", r"\.\.\.", "…"))
    every = np.ones(len(lines.length), bool)
    return {
        "words": words,
        "word_length": word_characters / np.maximum(words, 1),
        "alphabetic_words": alphabetic / tokens,
        "stop_words": stop_words,
        "hashes": hashes / tokens,
        "ellipses": (dots + ellipses) / tokens,
        "bullet_lines": lines.share(matching(lines.texts, r"^\s*[•-]"), every),
        "ellipsis_lines": lines.share(matching(lines.texts, r"(\.\.\.|…)\s*$"), every),
        **_repeated_lines(lines, size),
        **{name: column / size for name, column in zip(_GRAMS, grams.T, strict=True)},
    }


def _repeated_lines(lines: Lines, size: Array) -> dict[str, Array]:
    """A paragraph is a run of lines up to an empty one. It is counted on its first line."""
    filled = lines.length > 0
    opens = filled.copy()
    opens[1:] &= ~filled[:-1] | (lines.document[1:] != lines.document[:-1])
    paragraph = np.cumsum(opens)[filled] - 1
    starts = np.flatnonzero(opens[filled])
    place = (np.arange(len(paragraph)) - starts[paragraph]).astype(np.uint64)
    hashes = np.add.reduceat(lines.hash[filled] * (2 * place + 1), starts)
    again, length = np.zeros(len(filled), bool), np.zeros(len(filled))
    again[opens] = repeated(hashes, lines.document[opens])
    length[opens] = np.add.reduceat(lines.length[filled] + 1, starts) - 1
    line_again = repeated(lines.hash, lines.document)
    return {
        "repeated_paragraphs": lines.share(again, opens),
        "repeated_paragraph_characters": lines.total(again * length) / size,
        "repeated_lines": lines.share(line_again, filled),
        "repeated_line_characters": lines.total(line_again * lines.length) / size,
    }


@kernel
def _count(data: Array, bounds: Array, kinds: Array, stop_words: Array) -> tuple[Array, Array]:
    room = np.diff(bounds).max() + 1
    hashes, lengths, classes = np.empty(room, np.uint64), np.empty(room, np.int32), np.empty(room, np.int8)
    counts, grams = np.zeros((len(bounds) - 1, 5), np.int64), np.zeros((len(bounds) - 1, 9), np.int64)
    for row in range(len(counts)):
        tokens = split(data, bounds[row], bounds[row + 1], kinds, hashes, lengths, classes)
        words = word_characters = alphabetic = 0
        found = np.zeros(len(stop_words), np.bool_)
        for token in range(tokens):
            if classes[token] != PUNCTUATION:
                words, word_characters = words + 1, word_characters + lengths[token]
            alphabetic += classes[token] == WORD
            for index in range(len(stop_words)):
                found[index] |= hashes[token] == stop_words[index]
        counts[row] = tokens, words, word_characters, alphabetic, found.sum()
        _measure_grams(hashes[:tokens], lengths[:tokens], grams[row])
    return counts, grams


@kernel
def _measure_grams(hashes: Array, lengths: Array, characters: Array) -> None:
    """For n to 4, the characters in the commonest n-gram; from 5 to 10, those in n-grams seen before."""
    bits = int(np.log2(len(hashes) + 1)) + 2
    first, tally = np.empty(1 << bits, np.int32), np.empty(len(hashes), np.int32)
    grams = hashes ^ hashes >> np.uint64(31)
    for n in range(2, min(10, len(hashes)) + 1):
        places = len(hashes) - n + 1
        for place in range(places):
            grams[place] = (grams[place] ^ grams[place] >> np.uint64(29) ^ hashes[place + n - 1]) * GOLDEN
        first[:], tally[:] = -1, 0
        place = 0
        while place < places:
            slot = np.int64(grams[place] >> np.uint64(64 - bits))
            while first[slot] >= 0 and grams[first[slot]] != grams[place]:
                slot = slot + 1 & len(first) - 1
            if first[slot] < 0:
                first[slot] = place
            elif n > 4:
                characters[n - 2] += lengths[place : place + n].sum()
                place += n - 1  # no word is counted twice
            tally[first[slot]] += 1
            place += 1
        if n <= 4:
            top = tally.argmax()
            characters[n - 2] = (lengths[top : top + n].sum() + n - 1) * tally[top]
        elif not characters[n - 2]:
            return  # nor does a longer one repeat

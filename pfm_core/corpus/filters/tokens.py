"""Split text into words and punctuation, much as spaCy does for English, which FineWeb's thresholds assume."""

import numpy as np

from pfm_core.corpus.characters import LETTER, SPACE, kind_of
from pfm_tokenizers.utf8 import GOLDEN, Array, decode, kernel

PUNCTUATION, NUMBER, WORD = range(3)


@kernel
def _is_digit(code: int) -> bool:
    return 48 <= code <= 57


@kernel
def _stays_in_word(code: int, before: int, after: int, length: int, kinds: Array) -> bool:
    """Whether a mark that follows `length` characters of a word belongs to it."""
    inside = kind_of(after, kinds) >= LETTER
    if code == 46:  # 3.5, example.com, U.S. and J., but not end.Next
        return not (97 <= before <= 122 and 65 <= after <= 90) if inside else 65 <= before <= 90 and length <= 3
    if code == 44 or code == 58 or code == 47:  # 1,000 and 10:30 and 1/2
        return _is_digit(after)
    if code == 45:  # F-16
        return _is_digit(after) and not _is_digit(before)
    return inside and not (code == 39 or code == 0x2019 or 0x2013 <= code <= 0x2026)


@kernel
def split(data: Array, at: int, stop: int, kinds: Array, hashes: Array, lengths: Array, classes: Array) -> int:
    """Fill in each token's hash, length and class, and count the tokens."""
    count, before, in_word, in_url = 0, 32, False, False
    while at < stop:
        code, at = decode(data, at)
        kind = kind_of(code, kinds)
        if kind == SPACE:
            before, in_word, in_url = 32, False, False
            continue
        if kind >= LETTER:
            goes_on, in_word = in_word, True
        else:
            after = decode(data, at)[0] if at < stop else 32
            in_url |= in_word and code == 58 and after == 47
            if in_word and (code == 39 or code == 0x2019) and kind_of(after, kinds) >= LETTER:
                goes_on = False  # 's is a token
            elif in_word:
                goes_on = in_word = (in_url and after > 32) or _stays_in_word(
                    code, before, after, lengths[count - 1], kinds
                )
            else:
                goes_on = code == before and (code == 46 or code == 45 or code == 61)  # ... and -- and ==
        if not goes_on:
            hashes[count], lengths[count], classes[count] = 0, 0, PUNCTUATION
            count += 1
        hashes[count - 1] = (hashes[count - 1] + np.uint64(code)) * GOLDEN
        lengths[count - 1] += 1
        if kind >= LETTER:
            classes[count - 1] = max(classes[count - 1], NUMBER if _is_digit(code) else WORD)
        before = code
    return count


def token_hash(token: str) -> int:
    hashed = 0
    for character in token:
        hashed = (hashed + ord(character)) * int(GOLDEN) % 2**64
    return hashed


@kernel
def count_tokens(data: Array, bounds: Array, kinds: Array) -> Array:
    room = np.diff(bounds).max() + 1
    hashes, lengths, classes = np.empty(room, np.uint64), np.empty(room, np.int32), np.empty(room, np.int8)
    counts = np.zeros(len(bounds) - 1, np.int64)
    for row in range(len(counts)):
        counts[row] = split(data, bounds[row], bounds[row + 1], kinds, hashes, lengths, classes)
    return counts

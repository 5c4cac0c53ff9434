"""Signatures: the hashes by which documents are compared and held out."""

import itertools

import numpy as np
import pyarrow as pa
import xxhash

from pfm_core.corpus import characters
from pfm_core.corpus.characters import LETTER, UNSPACED, kind_of
from pfm_tokenizers.utf8 import GOLDEN, Array, buffers, decode, kernel

HASHES = 128
SHINGLE = 5  # words

# Each of the hash functions is a 32-bit `a * x + b`, with an odd `a`.
_A, _B = (
    np.array([xxhash.xxh32_intdigest(b"%d" % index, seed) | 1 for index in range(HASHES)], np.uint32) for seed in (1, 2)
)


def sign(texts: pa.Array) -> pa.Table:
    """For each text: `exact` hashes its bytes, `normal` its lower-cased words, and `minhash` its 5-grams."""
    data, bounds = buffers(texts)
    exact = b"".join(xxhash.xxh3_128_digest(data.data[start:stop]) for start, stop in itertools.pairwise(bounds))
    words, normal, minhash = _minhash(data, bounds, *characters.tables(), _A, _B)
    return pa.table(
        {
            "bytes": np.diff(bounds),
            "words": words,
            "normal": normal,
            "exact": pa.Array.from_buffers(pa.binary(16), len(texts), [None, pa.py_buffer(exact)]),
            "minhash": pa.Array.from_buffers(pa.binary(2 * HASHES), len(texts), [None, pa.py_buffer(minhash)]),
        }
    )


@kernel
def _mix(value: np.uint64) -> np.uint64:
    """The finaliser of SplitMix64."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)


@kernel
def _hash_words(data: Array, at: int, stop: int, kinds: Array, lower: Array, words: Array) -> int:
    """Fill `words` with a hash of each word, and count them. Without spaces, each letter is a word."""
    count, previous = 0, 0
    while at < stop:
        code, at = decode(data, at)
        kind = kind_of(code, kinds)
        if kind >= LETTER:
            if kind == UNSPACED or previous != LETTER:
                words[count] = 0
                count += 1
            words[count - 1] = (words[count - 1] + np.uint64(lower[code] if code < len(lower) else code)) * GOLDEN
        previous = kind
    return count


@kernel
def _minhash(data: Array, bounds: Array, kinds: Array, lower: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """MinHash (Broder, 1997), keeping 16 bits of each minimum (Li and König, 2010)."""
    rows = len(bounds) - 1
    counts, normal = np.zeros(rows, np.int64), np.zeros(rows, np.uint64)
    minhash = np.zeros((rows, HASHES), np.uint16)
    words = np.empty(np.diff(bounds).max() // 2 + 1, np.uint64)
    least = np.empty(HASHES, np.uint32)
    for row in range(rows):
        counts[row] = _hash_words(data, bounds[row], bounds[row + 1], kinds, lower, words)
        whole, shingle = GOLDEN, np.uint64(0)
        least[:] = 0xFFFFFFFF
        for index in range(counts[row]):
            words[index] = _mix(words[index])
            whole = _mix(whole + words[index])
            if index >= SHINGLE - 1:
                shingle = np.uint64(0)
                for word in range(index - SHINGLE + 1, index + 1):
                    shingle = shingle * GOLDEN + words[word]
                short = np.uint32(_mix(shingle))
                for function in range(HASHES):
                    least[function] = min(least[function], np.uint32(a[function] * short + b[function]))
        normal[row] = whole
        for function in range(HASHES):
            minhash[row, function] = least[function] & 0xFFFF
    return counts, normal, minhash

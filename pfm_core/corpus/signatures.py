"""Signatures: the hashes by which documents are compared and held out."""

import itertools

import numpy as np
import pyarrow as pa
import xxhash

from pfm_core.corpus import characters
from pfm_core.corpus.characters import LETTER, UNSPACED, kind_of
from pfm_tokenizers.utf8 import GOLDEN, Array, buffers, decode, kernel

HASHES = 256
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
            "minhash": pa.Array.from_buffers(pa.binary(HASHES), len(texts), [None, pa.py_buffer(minhash)]),
        }
    )


def normal_hashes(texts: pa.Array) -> Array:
    """The `normal` column of `sign` alone."""
    return _minhash(*buffers(texts), *characters.tables(), _A[:0], _B[:0])[1]


def gram_hashes(texts: pa.Array, n: int) -> tuple[Array, Array]:
    """A hash of each run of `n` lower-cased words, and the row that it is in."""
    return _gram_hashes(*buffers(texts), *characters.tables(), n)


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
    for index in range(count):
        words[index] = _mix(words[index])
    return count


@kernel
def _gram(words: Array, start: int, n: int) -> np.uint64:
    gram = np.uint64(0)
    for index in range(start, start + n):
        gram = gram * GOLDEN + words[index]
    return _mix(gram)


@kernel
def _gram_hashes(data: Array, bounds: Array, kinds: Array, lower: Array, n: int) -> tuple[Array, Array]:
    room = (bounds[-1] - bounds[0]) // 2 + len(bounds)
    hashes, rows, filled = np.empty(room, np.uint64), np.empty(room, np.int32), 0
    for row in range(len(bounds) - 1):
        words = hashes[filled:]  # each n-gram overwrites its first word
        for start in range(_hash_words(data, bounds[row], bounds[row + 1], kinds, lower, words) - n + 1):
            hashes[filled], rows[filled] = _gram(words, start, n), row
            filled += 1
    return hashes[:filled], rows[:filled]


@kernel
def _minhash(data: Array, bounds: Array, kinds: Array, lower: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """MinHash (Broder, 1997), keeping 8 bits of each minimum (Li and König, 2010)."""
    rows = len(bounds) - 1
    counts, normal = np.zeros(rows, np.int64), np.zeros(rows, np.uint64)
    minhash = np.zeros((rows, HASHES), np.uint8)
    words = np.empty(np.diff(bounds).max() // 2 + 1, np.uint64)
    least = np.empty(HASHES, np.uint32)
    for row in range(rows):
        counts[row] = _hash_words(data, bounds[row], bounds[row + 1], kinds, lower, words)
        whole = GOLDEN
        least[:] = 0xFFFFFFFF
        for index in range(counts[row]):
            whole = _mix(whole + words[index])
            if index >= SHINGLE - 1:
                short = np.uint32(_gram(words, index - SHINGLE + 1, SHINGLE))
                for function in range(len(a)):
                    least[function] = min(least[function], np.uint32(a[function] * short + b[function]))
        normal[row] = whole
        for function in range(HASHES):
            minhash[row, function] = _mix(np.uint64(least[function])) & np.uint64(0xFF)
    return counts, normal, minhash

"""Encode whole columns with a tokenizer that we trained, giving the ids that `tokenizers` gives."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from pfm_tokenizers.utf8 import GOLDEN, Array, buffers, decode, kernel

_NEVER = np.iinfo(np.int64).max  # the priority of neighbours that no merge joins
_MERGE_BITS = 21
_WORD_BITS = 17  # of the table of recent words


class ColumnEncoder:
    def __init__(self, vocabulary: Mapping[str, int], merges: Sequence[Sequence[str]]) -> None:
        self.characters = np.full(0x110000, -1, np.int32)
        for token, index in vocabulary.items():
            if len(token) == 1:
                self.characters[ord(token)] = index
        self.bytes = np.array([vocabulary[f"<0x{byte:02X}>"] for byte in range(256)], np.int32)
        ids = [[vocabulary[left], vocabulary[right], vocabulary[left + right]] for left, right in merges]
        self.merges = _index_merges(np.array(ids, np.int64).reshape(-1, 3))

    def __call__(self, texts: pa.Array) -> pa.Array:
        ids, offsets = _encode(*buffers(texts), self.characters, self.bytes, self.merges)
        return pa.LargeListArray.from_arrays(offsets, ids)


@kernel
def _find(merges: Array, left: int, right: int) -> int:
    """The row of a pair in the hash table of (pair, rank, joined token), or the free row where it would be."""
    pair = np.int64(left) << _MERGE_BITS | right
    row = int(np.uint64(pair) * GOLDEN >> np.uint64(33)) & len(merges) - 1
    while merges[row, 0] != pair and merges[row, 0] >= 0:
        row = row + 1 & len(merges) - 1
    return row


@kernel
def _index_merges(listed: Array) -> Array:
    merges = np.full((4 << int(np.log2(len(listed) + 1) + 1), 3), -1, np.int64)
    for rank in range(len(listed)):
        left, right, joined = listed[rank]
        merges[_find(merges, left, right)] = left << _MERGE_BITS | right, rank, joined
    return merges


@kernel
def _merge(tokens: Array, merges: Array, scratch: Array) -> int:
    """Join the best-ranked neighbours, leftmost first, until none can be. Returns how many tokens are left.

    `best` is a tournament tree over the places, so that a word of any length costs n log n.
    """
    count = len(tokens)
    best, after, before = scratch[: 2 * count], scratch[2 * count : 3 * count], scratch[3 * count : 4 * count]

    def priority(place: int) -> int:
        if tokens[place] < 0 or after[place] == count:
            return _NEVER
        rank = merges[_find(merges, tokens[place], tokens[after[place]]), 1]
        return _NEVER if rank < 0 else int(rank << 32 | place)

    for place in range(count):
        before[place], after[place] = place - 1, place + 1
        best[count + place] = priority(place)
    for node in range(count - 1, 0, -1):
        best[node] = min(best[2 * node], best[2 * node + 1])

    while best[1] != _NEVER:
        place = best[1] & 0xFFFFFFFF
        gone = after[place]
        tokens[place], tokens[gone] = merges[_find(merges, tokens[place], tokens[gone]), 2], -1
        after[place] = after[gone]
        if after[place] < count:
            before[after[place]] = place
        for changed in (gone, place, before[place]):
            if changed >= 0:
                node = count + changed
                best[node] = priority(changed)
                while node > 1:
                    node >>= 1
                    best[node] = min(best[2 * node], best[2 * node + 1])

    left = 0
    for place in range(count):
        if tokens[place] >= 0:
            tokens[left] = tokens[place]
            left += 1
    return left


@kernel
def _encode(data: Array, bounds: Array, characters: Array, byte_ids: Array, merges: Array) -> tuple[Array, Array]:
    """All ids, and where each text's begin. A word that was seen lately is copied from the output."""
    ids, offsets = np.empty(bounds[-1] - bounds[0], np.int32), np.zeros(len(bounds), np.int64)
    recent = np.zeros((1 << _WORD_BITS, 4), np.int64)  # a word's start and length, in bytes and in ids
    scratch, filled = np.empty(1024, np.int64), 0
    for row in range(len(bounds) - 1):
        start, end = bounds[row], bounds[row + 1]
        while start < end:
            stop, hashed = start, np.uint64(0)
            while stop < end and (data[stop] != 32 or stop == start or data[stop - 1] == 32):
                hashed = (hashed + data[stop]) * GOLDEN
                stop += 1
            slot = hashed >> np.uint64(64 - _WORD_BITS)
            matching = 0
            if recent[slot, 1] == stop - start:
                while matching < stop - start and data[recent[slot, 0] + matching] == data[start + matching]:
                    matching += 1

            if matching == stop - start:
                count = recent[slot, 3]
                for index in range(count):
                    ids[filled + index] = ids[recent[slot, 2] + index]
            else:
                count = _spell(data[start:stop], characters, byte_ids, ids[filled:])
                if len(scratch) < 4 * count:
                    scratch = np.empty(8 * count, np.int64)
                count = _merge(ids[filled : filled + count], merges, scratch)
                recent[slot] = start, stop - start, filled, count
            start, filled = stop, filled + count
        offsets[row + 1] = filled
    return ids[:filled].view(np.uint32), offsets


@kernel
def _spell(word: Array, characters: Array, byte_ids: Array, tokens: Array) -> int:
    """Write a token for each character, or for each of its bytes if it has none, and count them."""
    at = count = 0
    while at < len(word):
        code, following = decode(word, at)
        if characters[code] >= 0:
            tokens[count] = characters[code]
            count += 1
        else:
            for index in range(at, following):
                tokens[count] = byte_ids[word[index]]
                count += 1
        at = following
    return count

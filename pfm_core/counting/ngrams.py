"""A backoff n-gram model: its table, its scores and its files."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy
import xxhash

from pfm_core import storage
from pfm_core.models import origin
from pfm_core.shards.packing import Array
from pfm_tokenizers.utf8 import GOLDEN, buffers, kernel

NEVER = -99.0  # ARPA's logarithm of 0
_ARPA_LINES = 1 << 20  # written at a time


@kernel
def _extended(key: int, word: int) -> int:
    mixed = (np.uint64(key) + np.uint64(word + 1)) * GOLDEN
    return (mixed ^ mixed >> np.uint64(29)) * GOLDEN  # type: ignore[return-value]


@kernel
def keys_of(grams: Array) -> Array:
    """A hash of each row of words."""
    keys = np.zeros(len(grams), np.uint64)
    for row in range(len(grams)):
        for word in grams[row]:
            keys[row] = _extended(keys[row], word)
    return keys


@kernel
def _score(ids: Array, bounds: Array, order: int, keys: Array, values: Array, directory: Array, shift: int) -> Array:
    """The log10 chance of each id, given those before it in its text."""
    scores, hashes, backoffs = np.empty(len(ids), np.float32), np.zeros(order + 1, np.uint64), np.zeros(order + 1)
    for text in range(len(bounds) - 1):
        known = 0  # the length of the longest n-gram in the table that ends at the word before
        for at in range(bounds[text], bounds[text + 1]):
            longest, score = 0, 0.0
            for length in range(min(known + 1, order), 0, -1):
                key = _extended(hashes[length - 1], ids[at])
                bucket = np.int64(key >> np.uint64(shift))
                row = directory[bucket]
                while row < directory[bucket + 1] and keys[row] != key:
                    row += 1
                if row < directory[bucket + 1]:
                    score += 0.0 if longest else values[row, 0]
                    longest, hashes[length], backoffs[length] = max(longest, length), key, values[row, 1]
                else:
                    score += backoffs[length - 1]
            scores[at], known = score, longest
    return scores


@dataclass(frozen=True)
class NGrams:
    keys: Array  # sorted
    words: Array  # [n-grams, order], filled up with -1
    values: Array  # [n-grams, 2]: log10 of the chance, and of the weight for backing off from it as a context
    ends: Array  # the ids before and after a text

    @staticmethod
    def load(model: str) -> "NGrams":
        with origin.folder_of(model, ["model.safetensors"]) as folder:
            return NGrams(**safetensors.numpy.load_file(folder / "model.safetensors"))

    def save(self, folder: str, tokens: Sequence[str]) -> dict[str, str]:
        """Returns the digests of `model.safetensors` and `model.arpa`."""
        digest = xxhash.xxh3_128()
        with storage.writing(f"{folder}/model.arpa") as file:
            for part in self._arpa(pa.array(tokens)):
                file.write(part)
                digest.update(part)
        table = safetensors.numpy.save({name: getattr(self, name) for name in self.__dataclass_fields__})
        return {"model.arpa": digest.hexdigest()} | storage.write_folder(folder, {"model.safetensors": table})

    def surprise(self, texts: pa.Array) -> Array:
        """The nats of each list of ids, and of the end token after it."""
        nats, bounds = self.token_surprise(texts)
        return np.asarray(np.add.reduceat(nats, bounds[:-1]))

    def token_surprise(self, texts: pa.Array) -> tuple[Array, Array]:
        """The nats of all tokens, with 0 for each text's start token, and where each text begins among them."""
        offsets, texts_before = texts.offsets.to_numpy(), np.arange(len(texts) + 1)
        at = np.stack([offsets[:-1], offsets[1:]], 1).ravel() - offsets[0]
        ids = np.insert(texts.flatten().to_numpy().astype(np.int32), at, np.tile(self.ends, len(texts)))
        scores = self._scores(ids, bounds := offsets - offsets[0] + 2 * texts_before).astype(float)
        scores[bounds[:-1]] = 0
        return -np.log(10) * scores, bounds

    def following(self, ids: Sequence[int]) -> Array:
        """The log-probability of each word after `ids`."""
        context, words = ids[1 - self.words.shape[1] :], np.arange(self._vocab_size)
        texts = np.column_stack([np.broadcast_to(context, (len(words), len(context))), words]).astype(np.int32)
        scores = self._scores(texts.ravel(), np.arange(0, texts.size + 1, texts.shape[1]))
        return np.asarray(np.log(10) * scores[len(context) :: texts.shape[1]])

    @functools.cached_property
    def _vocab_size(self) -> int:
        return int((self.words[:, 1] < 0).sum())

    @functools.cached_property
    def _directory(self) -> tuple[Array, int]:
        """Where the keys begin that have each value of the leading bits, and how many bits follow those."""
        shift = 64 - len(self.keys).bit_length()
        sizes = np.bincount((self.keys >> np.uint64(shift)).astype(np.int64), minlength=1 << 64 - shift)
        return np.concatenate([[0], sizes.cumsum()]), shift

    def _scores(self, ids: Array, bounds: Array) -> Array:
        return _score(ids, bounds, self.words.shape[1], self.keys, self.values, *self._directory)

    def _arpa(self, tokens: pa.Array) -> Iterator[bytes]:
        order, lengths = self.words.shape[1], (self.words >= 0).sum(1)
        sizes = np.bincount(lengths, minlength=order + 1)
        yield ("\\data\\\n" + "".join(f"ngram {n}={sizes[n]}\n" for n in range(1, order + 1))).encode()
        for n in range(1, order + 1):
            yield f"\n\\{n}-grams:\n".encode()
            for rows in np.array_split(np.flatnonzero(lengths == n), sizes[n] // _ARPA_LINES + 1):
                chance, backoff = (pa.array(column).cast(pa.string()) for column in self.values[rows].T)
                words = pc.binary_join_element_wise(*map(tokens.take, self.words[rows, :n].T), " ")
                fields = pc.binary_join_element_wise(chance, words, *[backoff] * (n < order), "\t")
                data, bounds = buffers(pc.binary_join_element_wise(fields, "", "\n"))
                yield data[: bounds[-1]].tobytes()
        yield b"\n\\end\\\n"

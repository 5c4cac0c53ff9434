"""GloVe (Pennington et al., 2014): fit products of vectors to the logarithms of co-occurrence counts."""

import functools
import threading
from collections.abc import Callable, Sequence

import numpy as np

from pfm_core import storage
from pfm_core.counting import pairs
from pfm_core.counting.fitting import Fitting, Outcome
from pfm_core.counting.kernels import LINE, aligned, loose_kernel, prefetch
from pfm_core.models.origin import read_tokenizer
from pfm_core.shards.packing import Array

_ALPHA = 0.75


def store_counts(parts: Sequence[Array], url: str, seed: int) -> str:
    """A partition's counts, in random order."""
    found = pairs.summed(parts)
    found["count"] *= 1 + (found["first"] == found["second"])  # each of the two is the other's context
    storage.write(url, found[np.random.default_rng(seed).permutation(len(found))].tobytes())
    return url


@loose_kernel
def _learn(
    words: Array, contexts: Array, counts: Array, vectors: Array, squares: Array, biases: Array, rate: float, cap: float
) -> tuple[float, int]:
    """AdaGrad. `words` and `contexts` are rows of `vectors`, and `squares` has the sums of its squared steps.

    A row of `biases` has both.
    """
    loss, width = 0.0, vectors.shape[1]
    steps = np.empty((2, width), np.float32)
    for index in range(len(counts)):
        word, context, ahead = words[index], contexts[index], min(index + 2, len(counts) - 1)
        for channel in range(0, width, LINE):
            for row in (words[ahead], contexts[ahead]):
                prefetch(vectors, row, channel)
                prefetch(squares, row, channel)
        error = biases[word, 0] + biases[context, 0] - np.log(counts[index])
        for channel in range(width):
            error += vectors[word, channel] * vectors[context, channel]
        weight = np.float32(min(counts[index] / cap, 1) ** _ALPHA)
        loss, slope = loss + 0.5 * weight * error * error, np.float32(rate) * weight * error
        for channel in range(width):
            steps[0, channel], steps[1, channel] = slope * vectors[context, channel], slope * vectors[word, channel]
        for side, row in enumerate((word, context)):
            for channel in range(width):
                vectors[row, channel] -= steps[side, channel] / np.sqrt(squares[row, channel])
                squares[row, channel] += steps[side, channel] ** 2
            biases[row, 0] -= weight * error / np.sqrt(biases[row, 1])
            biases[row, 1] += (weight * error) ** 2
    return loss, len(counts)


def fit(fitting: Fitting, partitions: Sequence[str], progress: Callable[[int, int], None]) -> Outcome:
    """A step is one partition, which is all that is in memory beside the vectors."""
    tokenizer, width, reading = read_tokenizer(fitting.tokenizer), fitting.architecture.width, threading.Lock()
    size = tokenizer.vocab_size  # a word's row as a context is that much further on
    vectors = aligned((np.random.default_rng(fitting.seed).random((2 * size, width), np.float32) - 0.5) / width)
    squares, biases = aligned(np.ones_like(vectors)), np.tile(np.array([0, 1], np.float32), (2 * size, 1))
    read = functools.lru_cache(1)(storage.read)

    def update(step: int, thread: int) -> tuple[float, float]:
        with reading:
            found = np.frombuffer(read(partitions[(step - 1) % len(partitions)]), pairs.PAIR)
        ours = np.array_split(found, fitting.threads)[thread]
        mirrored = ours[ours["first"] != ours["second"]]
        words, contexts = (np.append(ours[a], mirrored[b]) for a, b in (("first", "second"), ("second", "first")))
        counts, cap = np.append(ours["count"], mirrored["count"]), float(fitting.objective.x_max or 1)
        return _learn(words, contexts + size, counts, vectors, squares, biases, fitting.schedule.learning_rate, cap)

    stats = fitting.run({"vectors": vectors, "squares": squares, "biases": biases}, update, progress)
    return fitting.write(vectors[:size] + vectors[size:], tokenizer, stats)

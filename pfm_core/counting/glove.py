"""GloVe (Pennington et al., 2014): fit products of vectors to the logarithms of co-occurrence counts."""

import functools
import math
import threading
from collections.abc import Callable, Sequence

import numpy as np

from pfm_core import storage
from pfm_core.counting import pairs
from pfm_core.counting.fitting import Fitting, Outcome, loose_kernel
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
def _learn(words: Array, contexts: Array, counts: Array, state: Array, rate: float, cap: float) -> tuple[float, int]:
    """AdaGrad. `state` is [2, words, 2, width + 1]: as a word and as a context, a vector and its bias, and their sums
    of squared steps."""
    loss, width = 0.0, state.shape[3] - 1
    for index in range(len(counts)):
        word, context = words[index], contexts[index]
        error = state[0, word, 0, width] + state[1, context, 0, width] - np.float32(math.log(counts[index]))
        for channel in range(width):
            error += state[0, word, 0, channel] * state[1, context, 0, channel]
        weight = np.float32(min(counts[index] / cap, 1) ** _ALPHA)
        loss += 0.5 * weight * error * error
        slope = np.float32(rate) * weight * error
        ours, theirs = state[0, word], state[1, context]
        for channel in range(width):
            our_step, their_step = slope * theirs[0, channel], slope * ours[0, channel]
            ours[0, channel] -= our_step / np.sqrt(ours[1, channel])
            theirs[0, channel] -= their_step / np.sqrt(theirs[1, channel])
            ours[1, channel] += our_step * our_step
            theirs[1, channel] += their_step * their_step
        for side in (ours, theirs):
            side[0, width] -= weight * error / np.sqrt(side[1, width])
            side[1, width] += (weight * error) ** 2
    return loss, len(counts)


def fit(fitting: Fitting, partitions: Sequence[str], progress: Callable[[int, int], None]) -> Outcome:
    """A step is one partition, which is all that is in memory beside the vectors."""
    tokenizer, width, reading = read_tokenizer(fitting.tokenizer), fitting.architecture.width, threading.Lock()
    state = np.ones((2, tokenizer.vocab_size, 2, width + 1), np.float32)
    state[:, :, 0] = (np.random.default_rng(fitting.seed).random(state[:, :, 0].shape, np.float32) - 0.5) / width
    read = functools.lru_cache(1)(storage.read)

    def update(step: int, thread: int) -> tuple[float, float]:
        with reading:
            found = np.frombuffer(read(partitions[(step - 1) % len(partitions)]), pairs.PAIR)
        ours = np.array_split(found, fitting.threads)[thread]
        mirrored = ours[ours["first"] != ours["second"]]
        words, contexts = (np.append(ours[a], mirrored[b]) for a, b in (("first", "second"), ("second", "first")))
        counts, cap = np.append(ours["count"], mirrored["count"]), float(fitting.objective.x_max or 1)
        return _learn(words, contexts, counts, state, fitting.schedule.learning_rate, cap)

    stats = fitting.run({"state": state}, update, progress)
    return fitting.write(state[:, :, 0, :width].sum(0), tokenizer, stats)

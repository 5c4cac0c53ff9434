"""word2vec (Mikolov et al., 2013): skip-gram and CBOW by negative sampling, with subsampling and phrases."""

import math
import threading
from collections.abc import Callable, Sequence

import numpy as np

from pfm_core.counting import pairs
from pfm_core.counting.fitting import Fitting, Outcome
from pfm_core.counting.kernels import LINE, aligned, loose_kernel, prefetch
from pfm_core.models.origin import read_tokenizer
from pfm_core.shards.mixture import Mixture
from pfm_core.shards.packing import Array

_PHRASE_DISCOUNT, _PHRASE_SCORE = 5, 100  # as in word2phrase
_NOISE_BITS = 22  # of the table from which noise words are drawn
_SURE = np.float32(20)  # a logit beyond which nothing changes
_SCORED = 8  # the loss is taken at one word in so many, as logarithms cost as much as the rest


def find_phrases(parts: Sequence[Array], counts: Array, tokenizer: str) -> Array:
    """Those of a partition's pairs of neighbours that are far more frequent than their words would make them."""
    found, known = pairs.summed(parts), read_tokenizer(tokenizer).tokens
    is_word = np.array([token[0].isalpha() and "_" not in token for token in known])
    firsts, seconds = found["first"], found["second"]
    scores = (found["count"] - _PHRASE_DISCOUNT) * counts.sum() / counts[firsts] / counts[seconds]
    found, taken = found[is_word[firsts] & is_word[seconds] & (scores > _PHRASE_SCORE)], set(known)
    return np.asarray(found[np.array([name not in taken for name in _names(found, known)], bool)])


def _names(phrases: Array, words: Sequence[str]) -> list[str]:
    return [f"{words[first]}_{words[second]}" for first, second, _ in phrases.tolist()]


def _joined(tokens: Array, phrases: Array, vocab_size: int, unknown_id: int, luck: Array) -> Array:
    """A phrase takes the place of its words half of the time, so that those are learnt too."""
    keys = phrases["first"].astype(np.int64) * vocab_size + phrases["second"]
    may_begin, may_end = np.zeros((2, vocab_size + 2), bool)  # with room for the negative marks
    may_begin[phrases["first"]] = may_end[phrases["second"]] = True
    at = np.flatnonzero(may_begin[tokens[:-1]] & may_end[tokens[1:]] & (luck[1:] < 0.5))
    wanted = tokens[at].astype(np.int64) * vocab_size + tokens[at + 1]
    numbers = keys.searchsorted(wanted).clip(max=len(keys) - 1)
    at, numbers = at[keys[numbers] == wanted], numbers[keys[numbers] == wanted]
    apart = np.diff(at, prepend=-2) > 1
    tokens[at[apart]], tokens[at[apart] + 1] = vocab_size + numbers[apart], unknown_id
    return tokens


@loose_kernel
def _learn(
    words: Array, reaches: Array, noise: Array, negatives: int, inputs: Array, outputs: Array, rate: float, cbow: bool
) -> tuple[float, int]:
    """`words` has a negative mark between texts, and at both ends. `noise` is used in turn, again and again."""
    width = inputs.shape[1]
    hidden, slope = np.empty(width, np.float32), np.empty(width, np.float32)
    loss, count, drawn = 0.0, 0, 0

    def regress(target: int, label: float, scored: bool) -> float:
        """A step of logistic regression. It adds the step for `hidden` to `slope`."""
        score = np.float32(0)
        for channel in range(width):
            score += hidden[channel] * outputs[target, channel]
        error = np.float32(label) - np.float32(1) / (np.float32(1) + np.exp(-min(max(score, -_SURE), _SURE)))
        step = error * np.float32(rate)
        for channel in range(width):
            slope[channel] += step * outputs[target, channel]
            outputs[target, channel] += step * hidden[channel]
        return -math.log(max(1 - abs(error), 1e-9)) if scored else 0.0

    for at in range(len(words)):
        first = last = at
        while words[at] >= 0 and at - first < reaches[at] and words[first - 1] >= 0:
            first -= 1
        while words[at] >= 0 and last - at < reaches[at] and words[last + 1] >= 0:
            last += 1
        # CBOW predicts the word once, from the mean of its context. Skip-gram does so from each word of it.
        for start in range(first, first + (last > first) if cbow else last + 1):
            if start == at and not cbow:
                continue
            stop, share = (last + 1, np.float32(1 / (last - first))) if cbow else (start + 1, np.float32(1))
            for channel in range(width):
                hidden[channel] = slope[channel] = 0
            for other in range(start, stop):
                word = words[other]
                for channel in range(width * (other != at)):
                    hidden[channel] += share * inputs[word, channel]

            scored, drawn = at % _SCORED == 0, drawn + negatives if drawn + 3 * negatives <= len(noise) else 0
            loss, count = loss + regress(words[at], 1, scored), count + scored
            for index in range(drawn, drawn + negatives):
                for channel in range(0, width, LINE):
                    prefetch(outputs, noise[index + negatives], channel)
                loss += regress(noise[index], 0, scored) if noise[index] != words[at] else 0
            for other in range(start, stop):
                word = words[other]
                for channel in range(width * (other != at)):
                    inputs[word, channel] += slope[channel]
    return loss, count


def fit(
    fitting: Fitting,
    mixture: Callable[[], Mixture],
    counts: Array,
    found: Sequence[Array],
    progress: Callable[[int, int], None],
) -> Outcome:
    """`found` has each partition's phrases."""
    tokenizer, settings, schedule = read_tokenizer(fitting.tokenizer), fitting.objective, fitting.schedule
    phrases = np.sort(np.concatenate([np.empty(0, pairs.PAIR), *found]), order=["first", "second"])
    window, negatives, unknown_id = settings.window or 1, settings.negatives or 1, tokenizer.unknown_id or 0
    shares = np.append(counts, phrases["count"] / 2) / counts.sum()
    shares[unknown_id] = 0
    ratios = (settings.subsample or 1) / shares.clip(1e-30)
    keeping = np.append((np.sqrt(ratios) + ratios) * (shares > 0), [1, 1]).astype(np.float32)  # the marks stay

    random, width = np.random.default_rng(fitting.seed), fitting.architecture.width
    below = (shares**0.75).cumsum()
    noise = random.permutation(below.searchsorted(np.linspace(0, below[-1], 1 << _NOISE_BITS, False), "right"))
    noise = np.tile(noise.clip(max=len(shares) - 1).astype(np.int32), 2)
    inputs = aligned((2 * random.random((len(shares), width), np.float32) - 1) / width)
    outputs, sequences, reading = aligned(0 * inputs), mixture(), threading.Lock()

    def update(step: int, thread: int) -> tuple[float, float]:
        places = range((step - 1) * schedule.batch_size, step * schedule.batch_size)[thread :: fitting.threads]
        with reading:
            rows = sequences.tokens(places)
        rows[:, -1] = -1  # which is the next sequence's first token
        tokens, random = np.append(-1, rows).astype(np.int32), np.random.default_rng([fitting.seed, step, thread])
        if len(phrases):
            tokens = _joined(tokens, phrases, len(counts), unknown_id, random.random(len(tokens)))
        words = tokens[random.random(len(tokens)) < keeping[tokens]]
        reaches, turned = random.integers(1, window + 1, len(words)), noise[random.integers(1 << _NOISE_BITS) :]
        rate, cbow = schedule.rate_at(step), settings.kind == "cbow"
        return _learn(words, reaches, turned, negatives, inputs, outputs, rate, cbow)

    stats = fitting.run({"inputs": inputs, "outputs": outputs}, update, progress)
    names = _names(phrases, tokenizer.tokens)
    return fitting.write(inputs, tokenizer.with_words(names), stats | {"phrases": len(phrases)})

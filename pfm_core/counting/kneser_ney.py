"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), with KenLM's pruning (Heafield et al., 2013).

An n-gram shares its last word but one with its suffixes and with all that have its context. So a partition by that
word holds all that its estimate needs, apart from the unigrams and the discounts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from pfm_core.bits import bits_per_byte
from pfm_core.counting.chunks import Chunk, partitioned
from pfm_core.counting.fitting import Fitting, Outcome
from pfm_core.counting.ngrams import NEVER, NGrams, keys_of
from pfm_core.models import origin
from pfm_core.pieces import read_table
from pfm_core.shards.packing import Array

_FALLBACK = np.array([0.5, 1, 1.5])  # discounts, where there is too little text to estimate them


@dataclass(frozen=True)
class Level:
    """A partition's n-grams of one order that survive pruning."""

    words: Array  # [n-grams, n]
    counts: Array  # below the top order, of the distinct words seen before it
    suffixes: Array  # rows of the level below; for bigrams, words
    contexts: Array  # [n-grams, 5]: of its context, the sum of all counts, of those pruned, and how many are 1, 2, more
    frequencies: Array  # how many n-grams, pruned or not, have each count up to 5 or more


def windows(chunk: Chunk, order: int, ends: tuple[int, int], partitions: int) -> list[Array]:
    """Each word and end of a document, after the words before it, or as many start tokens as it takes."""
    ids, documents, lengths = chunk.read()
    text = np.full(len(ids) + order * (len(lengths) + 1), ends[0], np.int32)
    text[np.arange(len(ids)) + order * documents + order - 1] = ids
    text[(lengths + order).cumsum() - 1] = ends[1]
    found = np.lib.stride_tricks.sliding_window_view(text, order)[np.flatnonzero(text != ends[0]) - order + 1]
    return partitioned(found, found[:, -2], partitions)


def _numbered(groups: Array, words: Array) -> Array:
    """The same number for rows that agree in both."""
    return np.asarray(pa.array(groups.astype(np.int64) << 32 | words).dictionary_encode().indices)


def count(parts: Sequence[Array], bos_id: int, prune: int) -> list[Level]:
    """The levels from the bigrams on."""
    rows = np.concatenate(parts)
    contexts, grams, order, found = rows[:, -2], rows[:, -1], rows.shape[1], []
    for n in range(2, order + 1):
        if n > 2:
            whole = rows[:, 1 - n] != bos_id
            rows, grams = rows[whole], grams[whole]
            contexts = _numbered(contexts[whole], rows[:, -n])
        shorter, grams = grams, _numbered(contexts, rows[:, -1])
        seen = np.bincount(grams)
        example = np.empty(len(seen), int)
        example[grams] = np.arange(len(grams))
        found.append((rows[example, -n:], seen, contexts[example], shorter[example]))

    levels: list[Level] = []
    renumbered = None
    for n, (words, seen, contexts, suffixes) in enumerate(found, 2):
        counts = seen
        if n < order:
            counts = np.where(words[:, 0] == bos_id, seen, np.bincount(found[n - 1][3], minlength=len(seen)))
        kept = seen > prune * (n > 2)
        sums = [counts, counts * ~kept, *(kept & (counts.clip(max=3) == size) for size in (1, 2, 3))]
        of_context = np.stack([np.bincount(contexts, each)[contexts[kept]] for each in sums], 1).astype(np.float32)
        suffixes = suffixes[kept] if renumbered is None else renumbered[suffixes[kept]]
        levels.append(Level(words[kept], counts[kept], suffixes, of_context, _frequencies(counts)))
        renumbered = kept.cumsum() - 1
    return levels


def _frequencies(counts: Array) -> Array:
    return np.bincount(counts.clip(max=5), minlength=6)


def _discounts(frequencies: Array) -> Array:
    """For the counts 1, 2, and 3 or more."""
    n, counts = frequencies[1:5], np.arange(1, 4)
    if not n.all():
        return _FALLBACK
    discounts = counts - (counts + 1) * n[0] / (n[0] + 2 * n[1]) * n[1:] / n[:-1]
    return discounts if (discounts > 0).all() else _FALLBACK


def _unigrams(partitions: Sequence[Sequence[Level]], vocab_size: int, impossible: Sequence[int]) -> Array:
    """What is discounted goes to all words alike."""
    counts = np.sum([np.bincount(levels[0].suffixes, minlength=vocab_size) for levels in partitions], axis=0)
    taken = np.append(0, _discounts(_frequencies(counts)))[counts.clip(max=3)]
    chances = (counts - taken + taken.sum() / (vocab_size - len(impossible))) / counts.sum()
    chances[list(impossible)] = 10**NEVER
    return np.asarray(chances)


def estimate(partitions: Sequence[Sequence[Level]], vocab_size: int, ends: tuple[int, int], pad_id: int) -> NGrams:
    unigrams = _unigrams(partitions, vocab_size, [ends[0], pad_id])
    words, chances, contexts, weights = [np.arange(vocab_size, dtype=np.int32)[:, None]], [unigrams], [], []
    discounts = [_discounts(np.sum([level.frequencies for level in same], 0)) for same in zip(*partitions, strict=True)]
    for levels in partitions:
        lower = unigrams
        for level, discount in zip(levels, discounts, strict=True):
            total = level.contexts[:, 0]
            weight = (level.contexts[:, 1] + level.contexts[:, 2:] @ discount) / total
            lower = (level.counts - discount[level.counts.clip(max=3) - 1]) / total + weight * lower[level.suffixes]
            words.append(level.words)
            chances.append(lower)
            contexts.append(keys_of(level.words[:, :-1].copy()))
            weights.append(weight)

    keys = np.concatenate(list(map(keys_of, words)))
    order, values = keys.argsort(), np.zeros((len(keys), 2), np.float32)
    values[:, 0] = np.log10(np.concatenate(chances))[order]
    values[keys[order].searchsorted(np.concatenate(contexts)), 1] = np.log10(np.concatenate(weights))
    filled = [np.pad(each, ((0, 0), (0, len(discounts) + 1 - each.shape[1])), constant_values=-1) for each in words]
    return NGrams(keys[order], np.concatenate(filled)[order], values, np.array(ends, np.int32))


def fit(fitting: Fitting, partitions: Sequence[Sequence[Level]], held_out: str) -> Outcome:
    tokenizer, texts = origin.read_tokenizer(fitting.tokenizer), read_table(held_out)["text"].combine_chunks()
    grams = estimate(partitions, tokenizer.vocab_size, (tokenizer.bos_id, tokenizer.eos_id), tokenizer.pad_id)
    files = grams.save(fitting.folder, tokenizer.tokens) | origin.describe(
        fitting.folder, fitting.architecture, tokenizer
    )
    stats: dict[str, Any] = {"parameters": len(grams.keys), "resumed_from_step": 0, "bits_per_byte": None}
    if size := len("".join(texts.to_pylist()).encode()):
        ids = tokenizer.encode_column(texts)
        nats, spelt = float(grams.surprise(ids).sum()), sum(map(tokenizer.spelling_nats, texts.to_pylist()))
        stats["perplexity"] = math.exp(nats / (len(ids.values) + len(ids)))
        stats["bits_per_byte"] = bits_per_byte(nats + spelt, size)
    return files, stats

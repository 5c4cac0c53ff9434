"""Examples in which an encoder reads a damaged text, and a decoder writes what it lacks or all of it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pfm_core.objectives.examples.passages import Passages, ranges, shuffled, sums_before
from pfm_core.objectives.series import Series
from pfm_core.shards.packing import Array, Rows


def _rewritten(passages: Passages, kept: Array, marked: Array, marks: Array | int) -> Passages:
    """With only the `kept` tokens, and with one of `marks` put before each `marked` place."""
    copies = kept.astype(int) + marked
    rewritten = passages.take(np.repeat(np.arange(len(kept)), copies))
    rewritten.ids[(copies.cumsum() - copies)[marked]] = marks
    return rewritten


def _example(series: Series, source: Passages, target: Passages) -> Rows:
    return replace(target.framed(series.tokenizer, targets=True), source=source.framed(series.tokenizer))


def span_corruption(series: Series, places: Sequence[int]) -> Rows:
    """Raffel et al., 2020. The tokens that stay and those that go are each cut into as many runs, which alternate."""
    passages, settings, sentinels = series.passages(places), series.settings, np.array(series.tokenizer.sentinels)
    lengths, owners = passages.lengths, passages.owners
    noise = np.minimum(np.round(lengths * (settings.rate or 0)).clip(1), lengths - 1)
    spans = np.minimum(np.round(noise / (settings.mean_span or 1)), lengths - noise).clip(1, len(sentinels))

    goes = passages.offsets >= (lengths - noise)[owners]  # for now, those that go come last
    sides = 2 * owners + goes
    firsts = sides.searchsorted(sides)
    places_in_side = np.arange(len(sides)) - firsts
    begins = np.empty(len(sides), bool)  # a run
    begins[shuffled(sides, np.where(places_in_side, passages.luck("cut"), 0))] = places_in_side < spans[owners]
    runs = sums_before(begins.astype(int), sides) + begins - 1
    order = np.lexsort((goes, runs, owners))

    goes, marked = goes[order], (goes & begins)[order]
    marks = sentinels[runs[order][marked]]
    return _example(series, _rewritten(passages, ~goes, marked, marks), _rewritten(passages, goes, marked, marks))


def denoise(series: Series, places: Sequence[int]) -> Rows:
    """Lewis et al., 2020."""
    settings, original = series.settings, series.passages(places)
    noise, passages, owners = settings.noise or [], original, original.owners
    if "permutation" in noise:
        begins = series.lexicon.sentence_starts(passages)
        turns = passages.luck("sentence", np.flatnonzero(begins))
        passages = passages.take(shuffled(owners, turns[begins.cumsum() - 1]))
    if "rotation" in noise:
        turns = (passages.luck("rotation", passages.starts) * passages.lengths).astype(int)
        offsets = (passages.offsets + turns[owners]) % passages.lengths[owners]
        passages = passages.take(passages.starts[owners] + offsets)

    kept, marked = np.ones(len(owners), bool), np.zeros(len(owners), bool)
    rate = (settings.rate or 0) / (1 + ({"infilling", "deletion"} <= set(noise)))
    if "infilling" in noise:  # a span of no tokens is a mask where nothing is missing
        mean = settings.mean_span or 1
        starts, lengths = passages.spans(None, np.cumprod([1, *mean / np.arange(1, 4 * mean + 10)]), rate)
        kept[ranges(starts, lengths)], marked[starts] = False, True
        too_long = np.bincount(owners, kept.astype(int) + marked) > series.sequences.context
        marked &= ~(kept & too_long[owners])
    if "deletion" in noise:
        kept &= passages.luck("deletion") >= rate / (1 - rate * ("infilling" in noise))
    return _example(series, _rewritten(passages, kept, marked, series.tokenizer.mask_id or 0), original)

"""Examples in which some tokens are hidden, and predicted where they stand."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pfm_core.objectives.examples import pairs
from pfm_core.objectives.examples.passages import Passages, ranges
from pfm_core.objectives.series import Series
from pfm_core.shards.packing import IGNORE, Array, Rows

# The relative chance of a span of each length, from 0 on.
_SPANS = {
    "none": np.array([0, 1]),
    "n-gram": np.array([0, 1, 1 / 2, 1 / 3]),  # Lan et al., 2020
    "geometric": np.array([0, *0.8 ** np.arange(10)]),  # Joshi et al., 2020
}
_PERMUTED_SPANS = np.array([0, 1, 1, 1, 1, 1])  # Yang et al., 2019, appendix A.3


def _masked(series: Series, passages: Passages, kept: float = 0.1, random: float = 0.1, **extras: Array) -> Rows:
    """Of the targets, a share is `kept` and another is `random`. The rest are masks."""
    settings, ordinary = series.settings, series.lexicon.ordinary
    words = series.lexicon.word_starts(passages) if settings.whole_word else None
    starts, lengths = passages.spans(words, _SPANS[settings.spans or "none"], settings.rate or 0)
    chosen, ids, targets = ranges(starts, lengths), passages.ids.copy(), np.full_like(passages.ids, IGNORE)
    targets[chosen] = ids[chosen]
    # SpanBERT treats all of a span alike.
    fate = passages.luck("fate", np.repeat(starts, lengths) if settings.spans == "geometric" else chosen)
    others = ordinary[(passages.luck("token", chosen) * len(ordinary)).astype(int)]
    ids[chosen] = np.select([fate < kept, fate < kept + random], [ids[chosen], others], series.tokenizer.mask_id or 0)
    return replace(passages, ids=ids).framed(series.tokenizer, targets, **extras)


def _with_labels(rows: Rows, labels: Array) -> Rows:
    """Each passage's label, at its first position."""
    is_first = rows.starts & ~np.roll(rows.starts, -1)  # unlike padding, it is followed by more of the passage
    column = np.full(rows.ids.shape, IGNORE)
    column[is_first] = labels
    return replace(rows, extras={**rows.extras, "sentence": column})


def masked(series: Series, places: Sequence[int]) -> Rows:
    """Devlin et al., 2019."""
    return _masked(series, series.passages(places))


def next_sentences(series: Series, places: Sequence[int]) -> Rows:
    passages, labels = pairs.exchanged(series, places)
    return _with_labels(_masked(series, passages), labels)


def ordered_sentences(series: Series, places: Sequence[int]) -> Rows:
    passages, labels = pairs.swapped(series, places)
    return _with_labels(_masked(series, passages), labels)


def to_replace(series: Series, places: Sequence[int]) -> Rows:
    """For ELECTRA's generator, masked as by its authors' code, with a random number for each of its samples."""
    passages = series.passages(places)
    return _masked(series, passages, kept=0.15, random=0, original=passages.ids, luck=passages.luck("sample"))


def permuted(series: Series, places: Sequence[int]) -> Rows:
    """XLNet's. The targets are the last tokens of a random order, and only the attention hides them."""
    passages, _ = pairs.exchanged(series, places)
    chosen = ranges(*passages.spans(None, _PERMUTED_SPANS, series.settings.rate or 0))
    targets, order = np.full((2, len(passages.ids)), IGNORE)
    targets[chosen], order[chosen] = passages.ids[chosen], 1 + passages.luck("order", chosen) * 2**31
    rows = passages.framed(series.tokenizer, targets, order=order)
    return replace(rows, extras={**rows.extras, "order": rows.extras["order"].clip(0)})

"""Cut passages in two, and exchange their parts. Nothing but the text tells whether that was done."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pfm_core.objectives.examples.lexicon import Lexicon
from pfm_core.objectives.examples.passages import Passages, ranges
from pfm_core.objectives.series import Series
from pfm_core.shards.packing import IGNORE, Array


def _tails(passages: Passages, lexicon: Lexicon, liking: Array) -> Array:
    """The length of each passage's second part, which begins a sentence if it can, or else a word. 0 if there is none.

    Among such beginnings, the one with the highest `liking`, from 0 to 1, is taken.
    """
    scores = 2 * lexicon.sentence_starts(passages) + lexicon.word_starts(passages) + 0.5 * liking
    stops = passages.starts + passages.lengths
    best = np.lexsort((np.where(passages.offsets, scores, -1), passages.owners))[stops - 1]
    return np.asarray((stops - best) % passages.lengths)


def swapped(series: Series, places: Sequence[int]) -> tuple[Passages, Array]:
    """In half of the passages, two runs of sentences change places. Those have the label 1.

    Where a sequence cuts a document off, the broken sentence stays at the edge, or it would give the order away.
    A passage with too few sentences is cut between words instead.
    """
    tokens, lexicon = series.sequences.tokens(places), series.lexicon
    passages = Passages.of(tokens[:, :-1], places, series.seed)
    rows, starts, lengths = passages.rows, passages.starts, passages.lengths
    owners, offsets, luck = passages.owners, passages.offsets, passages.luck("cut")
    cut_before = (np.diff(rows, prepend=-1) > 0) & (tokens[rows, 0] >= 0)
    cut_after = (np.diff(rows, append=len(tokens)) > 0) & (tokens[rows, -2:] >= 0).all(1)

    firsts, cuts, lasts = np.zeros((3, len(lengths)), int)
    for begins in (lexicon.word_starts(passages), lexicon.sentence_starts(passages)):
        first = cut_before * np.minimum.reduceat(np.where(begins & (offsets > 0), offsets, lengths[owners]), starts)
        last = np.where(cut_after, np.maximum.reduceat(begins * offsets, starts), lengths)
        usable = begins & (offsets > first[owners]) & (offsets < last[owners])
        chosen = np.lexsort((usable + luck, owners))[starts + lengths - 1]
        firsts, cuts, lasts = np.where(usable[chosen], [first, offsets[chosen], last], [firsts, cuts, lasts])

    turned = (passages.luck("swap", starts) < 0.5) & (cuts > 0)
    middles = np.where(turned, cuts, firsts)  # where the run that comes first begins
    bounds = np.array([[0 * firsts, middles, firsts, lasts], [firsts, lasts, middles, lengths]])
    order = ranges((starts + bounds[0]).T.ravel(), (bounds[1] - bounds[0]).T.ravel())
    seconds = (cuts > 0) * (lengths - np.where(turned, firsts + lasts - cuts, cuts))
    return replace(passages.take(order), seconds=seconds), np.where(cuts > 0, turned, IGNORE)


def exchanged(series: Series, places: Sequence[int]) -> tuple[Passages, Array]:
    """Half of the passages have the second part of another, and the label 1.

    The sequences at 2n and 2n + 1 pair their passages off by length. Both of a pair get second parts of one length,
    so that an exchange changes no length. What is left over of the longer part is a passage of its own.
    """
    both = series.passages([each for place in places for each in (place & ~1, place | 1)])
    couples, count = both.rows // 2, len(both.lengths)
    ranked = np.lexsort((-both.lengths, couples))
    is_even = (np.arange(count) - couples.searchsorted(couples)) % 2 == 0
    leading = np.flatnonzero(is_even[:-1] & (np.diff(couples) == 0))
    longer, shorter = ranked[leading], ranked[leading + 1]

    stops, wanted = both.starts + both.lengths, np.zeros(count)
    tails = _tails(both, series.lexicon, both.luck("cut"))
    wanted[longer] = tails[shorter]
    misfit = abs((stops - wanted)[both.owners] - np.arange(len(both.ids)))
    tails[longer] = _tails(both, series.lexicon, 1 / (1 + misfit))[longer]

    seconds, donors = np.zeros(count, int), np.arange(count)
    seconds[longer] = seconds[shorter] = np.minimum(tails[longer], tails[shorter])
    exchanging = both.luck("exchange", both.starts[longer]) < 0.5
    donors[longer[exchanging]], donors[shorter[exchanging]] = shorter[exchanging], longer[exchanging]
    cuts = stops - tails * (seconds > 0)
    labels = np.where(seconds > 0, donors != np.arange(count), IGNORE)

    ours = both.rows % 2 == np.array(places, int)[couples] % 2
    firsts, rests = cuts - both.starts, stops - cuts - seconds

    def in_turn(*columns: Array) -> Array:
        return np.ravel(np.stack(columns, 1)[ours])

    indices = ranges(in_turn(both.starts, cuts[donors], cuts + seconds), in_turn(firsts, seconds, rests))
    lengths = in_turn(firsts + seconds, rests)
    rows, seconds, labels = (
        each[lengths > 0]
        for each in (in_turn(couples, couples), in_turn(seconds, 0 * rests), in_turn(labels, np.full(count, IGNORE)))
    )
    return Passages(both.ids[indices], both.keys[indices], lengths[lengths > 0], rows, seconds), labels

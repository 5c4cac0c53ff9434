"""Examples in which a text is read as it is, and each token's neighbour is predicted."""

from collections.abc import Sequence

import numpy as np

from pfm_core.objectives.series import Series
from pfm_core.shards.packing import IGNORE, Array, Rows, pack
from pfm_core.shards.stream import BOUNDARY, PADDING


def causal_rows(tokens: Array, bos_id: int, eos_id: int) -> Rows:
    """A document is read from its start token on, and predicted up to its end token."""
    read, following = tokens[:, :-1], tokens[:, 1:]
    starts = read <= BOUNDARY
    targets = np.where(following <= BOUNDARY, eos_id, following)
    targets[read == PADDING] = IGNORE
    return Rows(np.where(starts, bos_id, read), starts, targets)


def next_tokens(series: Series, places: Sequence[int]) -> Rows:
    tokenizer = series.tokenizer
    return causal_rows(series.sequences.tokens(places), tokenizer.bos_id, tokenizer.eos_id) if places else pack([])


def neighbours(series: Series, places: Sequence[int]) -> Rows:
    rows = series.passages(places).framed(series.tokenizer)
    following = np.where(np.roll(rows.starts, -1), IGNORE, np.roll(rows.ids, -1))
    return Rows(rows.ids, rows.starts, following, {"previous": np.where(rows.starts, IGNORE, np.roll(rows.ids, 1))})

"""Rules, which turn stored signals into verdicts."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from pfm_core.pieces import Store


@dataclass(frozen=True)
class Rule:
    """Drops a document, for `reason`, if `compare(signal, threshold)`."""

    reason: str
    signal: str
    compare: Callable[[Any, float], Any]
    threshold: float


PRESETS = {
    "none": (),
    "standard": (
        Rule("empty", "visible", operator.eq, 0),
        Rule("garbled", "garbled", operator.gt, 0.1),
        Rule("no_words", "letters", operator.lt, 0.1),
        Rule("repetitive", "variety", operator.lt, 0.05),
    ),
}


def store_signals(store: Store, documents: str) -> str:
    from pfm_core.corpus.signals import measure  # numba is slow to import, and judging needs none

    return store.put("signals", measure(store.column(documents, "text")))


def judge(store: Store, signals: str, preset: str) -> dict[str, Any]:
    """Store a verdict for each document: the first rule of the preset that it breaks."""
    table = store.get(signals)
    reasons = np.full(len(table), None, object)
    for rule in reversed(PRESETS[preset]):
        reasons[rule.compare(table[rule.signal].to_numpy(), rule.threshold)] = rule.reason
    verdicts = pa.table({"reason": pa.array(reasons, pa.string())})
    return store_verdicts(store, verdicts, table["bytes"].to_numpy())


def store_verdicts(store: Store, verdicts: pa.Table, sizes: Any) -> dict[str, Any]:
    """Store a piece's verdicts, and count them."""
    kept = verdicts["reason"].is_null().to_numpy()
    return {
        "verdicts": store.put("verdicts", verdicts),
        "kept": int(kept.sum()),
        "kept_bytes": int(sizes[kept].sum()),
        "dropped": dict(Counter(verdicts["reason"].drop_null().to_pylist())),
    }

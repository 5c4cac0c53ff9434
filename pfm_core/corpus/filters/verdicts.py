"""The three steps of filtering a piece. Each stores its result, so that only the last knows thresholds."""

import importlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.corpus.filters.rules import RULES
from pfm_core.corpus.settings import C4
from pfm_core.pieces import Store

_SAMPLES = 3  # of each reason


def edit(store: Store, documents: str, c4: C4 | None, redact: bool) -> dict[str, str]:
    """Store the piece with its text changed, and the signals that doing so gave."""
    from pfm_core.corpus.filters import c4 as cleaning
    from pfm_core.corpus.filters import pii
    from pfm_core.corpus.signatures import normal_hashes

    table = store.get(documents)
    texts, signals = table["text"].combine_chunks(), dict[str, Any]()
    # What is held out must not depend on the filter, so it goes by the text as it was.
    table = table.append_column("normal", pa.array(normal_hashes(texts)))
    if c4:
        texts, signals = cleaning.clean(texts, c4)
    if redact:
        texts = pii.redact(texts)
    signals["edited_bytes"] = pc.binary_length(texts)
    edited = store.put_documents(table.set_column(1, "text", texts))
    return {"documents": edited, "signals": store.put("signals", pa.table(signals))}


def measure(store: Store, documents: str, name: str, arguments: Mapping[str, Any]) -> str:
    module = importlib.import_module(f"{__package__}.{name}")
    return store.put("signals", pa.table(module.measure(store.get(documents), **arguments)))


def read_signals(store: Store, tables: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    return {name: table[name] for table in map(store.get, tables) for name in table.column_names}


def judge(store: Store, tables: Sequence[str], thresholds: Mapping[str, float]) -> dict[str, Any]:
    """Store a verdict for each document. `thresholds` has the rules in force, in order."""
    signals = {name: column.to_numpy() for name, column in read_signals(store, tables).items()}
    scopes = {"any": True, "spaced": signals["unspaced"] < 0.3, "english": signals.get("language") == "en"}
    reasons = np.full(len(signals["bytes"]), None, object)
    for reason, threshold in reversed(list(thresholds.items())):
        rule = RULES[reason]
        broken = signals[rule.signal] < threshold if rule.drops == "under" else signals[rule.signal] > threshold
        reasons[broken & scopes[rule.scope]] = reason
    verdicts = pa.table({"reason": pa.array(reasons, pa.string())})
    return store_verdicts(store, verdicts, signals.get("edited_bytes", signals["bytes"]))


def store_verdicts(store: Store, verdicts: pa.Table, sizes: Any) -> dict[str, Any]:
    """Store a piece's verdicts, count them, and note the first rows dropped for each reason."""
    reasons = verdicts["reason"].to_numpy()
    kept = verdicts["reason"].is_null().to_numpy()
    dropped = Counter(reasons[~kept])
    return {
        "verdicts": store.put("verdicts", verdicts),
        "kept": int(kept.sum()),
        "kept_bytes": int(sizes[kept].sum()),
        "dropped": dict(dropped),
        "samples": {reason: np.flatnonzero(reasons == reason)[:_SAMPLES].tolist() for reason in dropped},
    }

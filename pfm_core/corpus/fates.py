"""What became of a document, and why."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow.compute as pc

from pfm_core.corpus.filters.pii import redact
from pfm_core.corpus.filters.rules import RULES
from pfm_core.corpus.filters.verdicts import read_signals
from pfm_core.pieces import Piece, Store

_EXCERPT = 400  # characters
_MOST = 100  # documents that share an id


def sample_documents(store: Store, piece: Piece, rows: Mapping[str, list[int]]) -> dict[str, list[dict[str, str]]]:
    """The ids and beginnings of the rows listed for each reason. Samples get passed around, so they are redacted."""
    documents, samples = store.get(piece.documents, ["id", "text"]), {}
    for reason, some in rows.items():
        chosen = documents.take(some)
        texts = redact(pc.utf8_slice_codeunits(chosen["text"].combine_chunks(), 0, 2 * _EXCERPT)).to_pylist()
        samples[reason] = [
            {"id": name, "text": text[:_EXCERPT]} for name, text in zip(chosen["id"].to_pylist(), texts, strict=True)
        ]
    return samples


def find_fates(
    store: Store, stages: Mapping[str, Sequence[Piece]], thresholds: Mapping[str, Mapping[str, float]], name: str
) -> list[dict[str, Any]]:
    """A record for each document of that id. `stages` holds the pieces after each data stage that has run."""

    def rows(piece: Piece) -> Any:
        return np.flatnonzero(pc.equal(store.column(piece.documents, "id"), name))

    with ThreadPoolExecutor(8) as pool:
        places = [(index, int(row)) for index, found in enumerate(pool.map(rows, stages["ingest"])) for row in found]
    fates = []
    for index, row in places[:_MOST]:
        pieces = {stage: listed[index] for stage, listed in stages.items()}
        fate = _fate(store, pieces, row)
        if rule := RULES.get(fate["reason"]):
            limit = thresholds[fate["source"]][rule.reason]
            fate["rule"] = {"signal": rule.signal, "drops": rule.drops, "threshold": limit}
        fates.append({"id": name, **fate})
    return fates


def _fate(store: Store, pieces: Mapping[str, Piece], row: int) -> dict[str, Any]:
    tables = pieces["filter"].signals if "filter" in pieces else ()
    fate: dict[str, Any] = {
        "source": pieces["ingest"].source,
        "text": store.column(pieces["ingest"].documents, "text")[row].as_py()[:_EXCERPT],
        "signals": {name: column[row].as_py() for name, column in read_signals(store, tables).items()},
        "survivor": None,
    }
    if verdicts := pieces["dedup"].verdicts if "dedup" in pieces else None:
        fate["normal"] = store.column(verdicts, "normal")[row].as_py()
    else:
        from pfm_core.corpus.signatures import normal_hashes

        fate["normal"] = int(normal_hashes(store.column(pieces["ingest"].documents, "text")[row : row + 1])[0])
    for stage, piece in pieces.items():
        verdict = store.get(piece.verdicts).slice(row, 1).to_pylist()[0] if piece.verdicts else {}
        fate |= {"kept": not verdict.get("reason"), "stage": stage, "reason": verdict.get("reason")}
        fate["split"] = verdict.get("split")
        if verdict.get("survivor_piece"):
            fate["survivor"] = store.column(verdict["survivor_piece"], "id")[verdict["survivor_row"]].as_py()
        if not fate["kept"]:
            break
    return fate

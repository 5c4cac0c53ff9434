"""Turn records into pieces of documents."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json

from pfm_core.corpus.readers import Dropped, Options, Span, Text, Unreadable, read_span
from pfm_core.corpus.settings import Dedup, Source
from pfm_core.errors import Failure
from pfm_core.fields import MISSING, key_of, lookup
from pfm_core.pieces import Store

PIECE_CHARACTERS = 16 << 20
PIECE_DOCUMENTS = 100_000
# `fields` holds a record's other fields as JSON, so files need not agree on them.
DOCUMENTS = pa.schema([("id", pa.string()), ("text", pa.large_string()), ("fields", pa.large_string())])
_LOCATED = 20  # problems in a receipt; the rest are only counted

Document = tuple[str, str, bytes | None]


def ingest(store: Store, spans: Sequence[Span], source: Source, purged: Sequence[str] = ()) -> dict[str, Any]:
    """Store the documents in `spans` that match no `purged` marks. Returns their pieces, and what was left out."""
    receipt: dict[str, Any] = {"pieces": [], "unreadable": 0, "dropped": Counter(), "problems": [], "unknown": []}
    documents: list[Document] = []
    characters = 0
    for place, record in _read(spans, source):
        if isinstance(record, Unreadable):
            receipt["unreadable"] += 1
            if receipt["unreadable"] <= _LOCATED:
                receipt["problems"].append(f"{place}: {record.cause}")
        elif isinstance(record, Dropped):
            receipt["dropped"][record.reason] += 1
            if record.reason == "unknown_kind" and len(receipt["unknown"]) < _LOCATED:
                receipt["unknown"].append(place)
        else:
            fields = record.fields and to_json(record.fields, bytes_mode="base64", inf_nan_mode="null", fallback=str)
            documents.append((record.id or place, record.text, fields or None))
            characters += len(record.text) + len(fields)
            if characters >= PIECE_CHARACTERS or len(documents) == PIECE_DOCUMENTS:
                _store(store, documents, purged, receipt)
                documents, characters = [], 0
    if documents:
        _store(store, documents, purged, receipt)
    return receipt


def _read(spans: Sequence[Span], source: Source) -> Iterator[tuple[str, Text | Unreadable | Dropped]]:
    options = Options(columns=(source.text_field,), extractor=source.extractor)
    for span in spans:
        for position, record in read_span(span, options):
            place = f"{span.file.name}:{position}" if position else span.file.name
            place = place.encode(errors="backslashreplace").decode()  # a file's name can be any bytes
            yield place, _text(record, source) if isinstance(record, dict) else record
        if not span.file.is_unchanged():  # or the cache would hold new documents under the old content's key
            raise Failure(f"{span.file.url} changed during the run. Run again once it is complete.")


def _text(record: dict[str, Any], source: Source) -> Text | Unreadable:
    text, name = lookup(record, source.text_field), lookup(record, source.id_field)
    if text is MISSING:
        found = ", ".join(list(record)[:30]) or "none"
        return Unreadable(f"no field '{source.text_field}' (fields found: {found}); set the source's text_field")
    if not isinstance(text, str):
        return Unreadable(f"the field '{source.text_field}' holds {'null' if text is None else type(text).__name__}")
    for taken in (source.text_field, source.id_field):
        record.pop(key_of(record, taken), None)  # type: ignore[arg-type]
    return Text(text, None if name in (MISSING, None) else str(name), record)


def _store(store: Store, documents: list[Document], purged: Sequence[str], receipt: dict[str, Any]) -> None:
    table = pa.table(list(zip(*documents, strict=True)), schema=DOCUMENTS)
    if purged:
        table = _without(store, table, purged)
        receipt["dropped"] += Counter(purged=len(documents) - len(table))
    if rows := len(table):
        size = pc.sum(pc.binary_length(table["text"])).as_py()
        receipt["pieces"].append(
            {"documents": store.put_documents(table), "rows": rows, "kept": rows, "kept_bytes": size}
        )


def _without(store: Store, documents: pa.Table, purged: Sequence[str]) -> pa.Table:
    from pfm_core.corpus.exclusion import matching  # numba is slow to import
    from pfm_core.corpus.signatures import sign

    signatures = sign(documents["text"].combine_chunks())
    return documents.filter(
        ~np.any([matching(store, signatures, marks, Dedup().threshold) for marks in purged], axis=0)
    )

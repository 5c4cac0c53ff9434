"""Turn records into pieces of documents."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from pydantic_core import to_json

from pfm_core.corpus.readers import READERS, Span, Unreadable
from pfm_core.errors import Failure
from pfm_core.fields import MISSING, key_of, lookup
from pfm_core.pieces import Store

PIECE_CHARACTERS = 16 << 20
PIECE_DOCUMENTS = 100_000
# `fields` holds a record's other fields as JSON, so files need not agree on them.
DOCUMENTS = pa.schema([("id", pa.string()), ("text", pa.large_string()), ("fields", pa.large_string())])
_PROBLEMS = 20  # located in a receipt; the rest are only counted

Document = tuple[str, str, bytes | None]


def ingest(store: Store, spans: Sequence[Span], text_field: str, id_field: str) -> dict[str, Any]:
    """Store the documents in `spans`. Returns their pieces, and what could not be read."""
    receipt: dict[str, Any] = {"pieces": [], "unreadable": 0, "problems": []}
    documents: list[Document] = []
    characters = 0
    for place, document in _read(spans, text_field, id_field):
        if isinstance(document, Unreadable):
            receipt["unreadable"] += 1
            if len(receipt["problems"]) < _PROBLEMS:
                receipt["problems"].append(f"{place}: {document.cause}")
            continue
        documents.append(document)
        characters += len(document[1]) + len(document[2] or b"")
        if characters >= PIECE_CHARACTERS or len(documents) == PIECE_DOCUMENTS:
            receipt["pieces"].append(_store(store, documents))
            documents, characters = [], 0
    if documents:
        receipt["pieces"].append(_store(store, documents))
    return receipt


def _read(spans: Sequence[Span], text_field: str, id_field: str) -> Iterator[tuple[str, Document | Unreadable]]:
    for span in spans:
        name = span.file.name.encode(errors="backslashreplace").decode()  # a file's name can be any bytes
        for position, record in READERS[span.file.extension].read(span):
            place = f"{name}:{position}" if position else name
            if isinstance(record, dict):
                yield place, _document(record, place, text_field, id_field)
            else:
                yield place, (place, record, None) if isinstance(record, str) else record
        if not span.file.is_unchanged():  # or the cache would hold new documents under the old content's key
            raise Failure(f"{span.file.url} changed during the run. Run again once it is complete.")


def _document(record: dict[str, Any], place: str, text_field: str, id_field: str) -> Document | Unreadable:
    text, name = lookup(record, text_field), lookup(record, id_field)
    if text is MISSING:
        found = ", ".join(list(record)[:30]) or "none"
        return Unreadable(f"no field '{text_field}' (fields found: {found}); set the source's text_field")
    if not isinstance(text, str):
        return Unreadable(f"the field '{text_field}' holds {'null' if text is None else type(text).__name__}")
    for taken in (text_field, id_field):
        record.pop(key_of(record, taken), None)  # type: ignore[arg-type]
    fields = to_json(record, bytes_mode="base64", inf_nan_mode="null", fallback=str) if record else None
    return place if name in (MISSING, None, "") else str(name), text, fields


def _store(store: Store, documents: list[Document]) -> dict[str, Any]:
    table = pa.table(list(zip(*documents, strict=True)), schema=DOCUMENTS)
    text_bytes = table["text"].chunk(0).buffers()[2].size
    name = store.put("documents", table, use_dictionary=False)
    return {"documents": name, "rows": len(table), "kept": len(table), "kept_bytes": text_bytes}

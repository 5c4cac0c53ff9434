"""Write the documents that a stage kept as one file."""

import os
from collections.abc import Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.pieces import Piece, Store

_OURS = ("id", "text", "source")


def export_documents(store: Store, pieces: Sequence[Piece], destination: str) -> None:
    writers = {".jsonl": _write_json_lines, ".parquet": _write_parquet}
    if not (writer := writers.get(os.path.splitext(destination)[1].lower())):
        raise Mistake(f"Cannot write documents to {destination}: end the name with {' or '.join(writers)}.")
    with storage.writing(destination) as file:
        writer(store, [piece for piece in pieces if piece.kept], file)


def _records(store: Store, piece: Piece) -> Iterator[dict[str, Any]]:
    for document in store.kept(piece).to_pylist():
        record = {"id": document["id"], "text": document["text"], "source": piece.source}
        fields = from_json(document["fields"] or "{}")
        for name, value in fields.items():
            spare = name
            while spare in record or (spare != name and spare in fields):
                spare = f"original_{spare}"
            record[spare] = value
        yield record


def _write_json_lines(store: Store, pieces: Sequence[Piece], file: IO[bytes]) -> None:
    for piece in pieces:
        file.writelines(to_json(record) + b"\n" for record in _records(store, piece))


def _write_parquet(store: Store, pieces: Sequence[Piece], file: IO[bytes]) -> None:
    """A first pass finds each field's type. A field that has none that Parquet can hold is written as JSON."""
    types: dict[str, pa.DataType | None] = dict.fromkeys(_OURS, pa.string())
    for piece in pieces:
        records = list(_records(store, piece))
        for name in dict.fromkeys(name for record in records for name in record if name not in _OURS):
            types[name] = _widened(types.get(name, pa.null()), [record.get(name) for record in records])

    schema = pa.schema((name, pa.string() if kind is None else kind) for name, kind in types.items())
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for piece in pieces:
            records = list(_records(store, piece))
            for name in (name for name, kind in types.items() if kind is None):
                for record in records:
                    if record.get(name) is not None:
                        record[name] = to_json(record[name]).decode()
            writer.write_table(pa.Table.from_pylist(records, schema))


def _widened(kind: pa.DataType | None, values: list[Any]) -> pa.DataType | None:
    if kind is None:
        return None
    try:
        schemas = [pa.schema([("field", each)]) for each in (kind, pa.array(values).type)]
        both = pa.unify_schemas(schemas, promote_options="permissive")
        pq.write_table(both.empty_table(), pa.BufferOutputStream())  # refuses a struct without fields
    except (pa.ArrowException, OverflowError):
        return None
    return both.types[0]

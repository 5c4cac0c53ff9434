"""Pieces: the units in which a corpus is stored, cached and spread over workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pfm_core import storage

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class Piece:
    """Some documents of one source, and what the stages so far decided about each."""

    source: str
    documents: str  # a table in the `Store`: id, text, fields
    rows: int
    kept: int
    kept_bytes: int
    verdicts: str | None = None  # a table with a row per document, whose `reason` is null if it is kept
    signals: Sequence[str] = ()  # the filter's tables, each with a row per document
    original: str | None = None  # `documents` as they were ingested, from the filter on


def parquet(table: "pa.Table", **options: Any) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_statistics=False, **options)
    return bytes(sink.getvalue())


def read_table(url: str, columns: list[str] | None = None) -> "pa.Table":
    import pyarrow.parquet as pq

    with storage.open_file(url) as file:
        return pq.ParquetFile(file).read(columns, use_threads=False).combine_chunks()


@dataclass(frozen=True)
class Store:
    """Parquet tables named by their content, so that equal results are equal names. Only a purge changes one."""

    root: str

    def url(self, name: str) -> str:
        return f"{self.root}/{name}"

    def put(self, kind: str, table: "pa.Table", **options: Any) -> str:
        return self.put_bytes(kind, parquet(table, **options))

    def put_documents(self, table: "pa.Table") -> str:
        return self.put("documents", table, use_dictionary=False)

    def put_bytes(self, kind: str, content: bytes) -> str:
        name = f"{kind}/{storage.digest(content)}.parquet"
        storage.write(self.url(name), content)
        return name

    def get(self, name: str, columns: list[str] | None = None) -> "pa.Table":
        return read_table(self.url(name), columns)

    def column(self, name: str, column: str) -> "pa.Array":
        return self.get(name, [column])[column].combine_chunks()

    def kept(self, piece: Piece) -> "pa.Table":
        """The documents of a piece that no stage has dropped."""
        documents = self.get(piece.documents)
        return documents.filter(self.column(piece.verdicts, "reason").is_null()) if piece.verdicts else documents

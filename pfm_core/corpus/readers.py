"""Readers: each turns a stretch of one kind of file into records."""

import codecs
import gzip
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.files import File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD_BYTES = 256 << 20
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError)  # of the file, not of the way to it


@dataclass(frozen=True)
class Span:
    """A stretch of a file that can be read alone: bytes of JSON lines, or row groups of Parquet."""

    file: File
    start: int = 0
    stop: int | None = None
    first: int = 1  # the position in the file of the first record


@dataclass(frozen=True)
class Unreadable:
    cause: str


# A record comes with its line or row. A file that is one document has no position, and is just its text.
Records = Iterator[tuple[int | None, dict[str, Any] | str | Unreadable]]


def _whole(file: File, size: int) -> list[Span]:
    return [Span(file)]


@dataclass(frozen=True)
class Reader:
    read: Callable[[Span], Records]
    cut: Callable[[File, int], list[Span]] = _whole  # into spans of about so many bytes


def _within_limit(record: bytes, where: str) -> bytes:
    if len(record) > MAX_RECORD_BYTES:
        raise Mistake(f"{where} is over {MAX_RECORD_BYTES >> 20} MB, the limit for one document. Split it.")
    return record


def read_json_lines(span: Span) -> Records:
    number, offset = span.first, span.start
    with storage.open_file(span.file.url, span.file.compression) as file:
        if offset:
            file.seek(offset)
        try:
            while offset != span.stop and (line := file.readline(MAX_RECORD_BYTES + 1)):
                offset += len(line)
                if content := _within_limit(line, span.file.url).removeprefix(codecs.BOM_UTF8).strip():
                    yield number, _parse(content)
                number += 1
        except DAMAGE as error:
            yield number, Unreadable(f"the file is damaged or cut off from here on ({error})")


def _parse(line: bytes) -> dict[str, Any] | Unreadable:
    try:
        record = from_json(line, cache_strings="keys")
    except ValueError as error:
        if b"\0" in line:
            return Unreadable("not UTF-8 text (UTF-16?); save the file as UTF-8")
        return Unreadable(f"not one JSON object in UTF-8 on one line ({str(error).partition(' at line')[0]})")
    return record if isinstance(record, dict) else Unreadable("not a JSON object; write one object per line")


def cut_json_lines(file: File, size: int) -> list[Span]:
    if file.compression:
        return [Span(file)]
    spans, first = [], 1
    with storage.open_file(file.url) as content:
        start = 0
        while block := content.read(size) + _within_limit(content.readline(MAX_RECORD_BYTES + 1), file.url):
            spans.append(Span(file, start, start + len(block), first))
            start, first = start + len(block), first + block.count(b"\n")
    return spans


def read_parquet(span: Span) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = span.first
    with storage.open_file(span.file.url, span.file.compression) as file:
        try:
            table = pq.ParquetFile(file)
        except pa.ArrowInvalid:
            yield None, Unreadable("not Parquet, or cut off")
            return
        groups = range(table.num_row_groups)[span.start : span.stop]
        for batch in table.iter_batches(1024, list(groups), use_threads=False) if groups else ():
            yield from enumerate(batch.to_pylist(), number)
            number += len(batch)


def cut_parquet(file: File, size: int) -> list[Span]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with storage.open_file(file.url, file.compression) as content:
        try:
            metadata = pq.read_metadata(content)
        except pa.ArrowInvalid:
            return [Span(file)]  # reading it reports the damage
    spans, start, first, rows, filled = [], 0, 1, 0, 0
    for stop in range(1, metadata.num_row_groups + 1):
        group = metadata.row_group(stop - 1)
        rows, filled = rows + group.num_rows, filled + group.total_byte_size
        if filled >= size or stop == metadata.num_row_groups:
            spans.append(Span(file, start, stop, first))
            start, first, filled = stop, rows + 1, 0
    return spans


def read_text(span: Span) -> Records:
    try:
        with storage.open_file(span.file.url, span.file.compression) as file:
            content = _within_limit(file.read(MAX_RECORD_BYTES + 1), span.file.url)
        yield None, content.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        yield None, Unreadable(f"not UTF-8 at byte {error.start}; save the file as UTF-8")
    except DAMAGE as error:
        yield None, Unreadable(f"the file is damaged or cut off ({error})")


READERS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], Reader(read_json_lines, cut_json_lines)),
    ".parquet": Reader(read_parquet, cut_parquet),
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], Reader(read_text)),
}

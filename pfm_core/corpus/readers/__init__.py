"""Readers turn files into records. To add a format, write its file and list it here."""

import io
import shutil
import tempfile
from contextlib import ExitStack
from typing import IO

from pfm_core import storage
from pfm_core.corpus.readers import archives, delimited, documents, json_records, parquet, web
from pfm_core.corpus.readers.reader import Dropped, Options, Reader, Records, Span, Text, Unreadable
from pfm_core.corpus.readers.streams import DAMAGE, decompressed

__all__ = ["READERS", "Dropped", "Options", "Span", "Text", "Unreadable", "read_span"]


def read_span(span: Span, options: Options) -> Records:
    with storage.open_file(span.file.url) as content:
        if (span.start or span.stop) and not READERS[span.file.extension].seeks:
            content.seek(span.start)
            content = io.BytesIO(content.read(span.stop - span.start)) if span.stop else content
        yield from _read(content, span, options, storage.is_seekable(span.file.url))


def _read(content: IO[bytes], span: Span, options: Options, seekable: bool) -> Records:
    reader, position = READERS[span.file.extension], None
    try:
        with ExitStack() as stack:
            content = decompressed(content, span.file)
            if reader.seeks and (span.file.compression or not seekable):
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(content, copy)
                (content := copy).seek(0)
            for position, record in reader.read(content, span, options):
                yield position, record
    except DAMAGE as error:
        yield position, Unreadable(f"the file is damaged or cut off{' after this' if position else ''} ({error})")


def _read_member(content: IO[bytes], span: Span, options: Options) -> Records:
    """Archives within archives are not opened."""
    if span.file.extension in _DOCUMENTS:
        yield from _read(content, span, options, seekable=False)
    else:
        yield None, Dropped("unknown_kind")


_DOCUMENTS = {
    **dict.fromkeys([".jsonl", ".ndjson"], Reader(json_records.read_lines, json_records.cut_lines)),
    ".json": Reader(json_records.read_any, json_records.cut_any),
    ".parquet": Reader(parquet.read, parquet.cut, seeks=True),
    **dict.fromkeys(delimited.SEPARATORS, Reader(delimited.read)),
    **dict.fromkeys([".txt", ".text", ".md", ".markdown", ".rst"], Reader(documents.read_text)),
    ".pdf": Reader(documents.read_pdf),
    **dict.fromkeys([".html", ".htm", ".xhtml"], Reader(web.read_html)),
    **dict.fromkeys([".warc", ".wet"], Reader(web.read_warc, web.cut_warc)),
}
READERS = _DOCUMENTS | {
    ".tar": Reader(archives.tar_reader(_read_member)),
    ".zip": Reader(archives.zip_reader(_read_member), archives.cut_zip, seeks=True),
}

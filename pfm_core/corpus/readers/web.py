"""Web pages: HTML files, and the WARC and WET files of crawls."""

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from pfm_core import storage
from pfm_core.corpus.readers import reader
from pfm_core.corpus.readers.reader import Dropped, Options, Record, Records, Span, Text, Unreadable, read_all
from pfm_core.files import File

_LENGTH = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)
_HEADER_BYTES = 1 << 20


def main_text(html: str, extractor: str) -> str:
    """trafilatura is better and ten times slower, so by default it only gets the pages that come out empty."""
    if extractor == "resiliparse":
        from resiliparse.extract.html2text import extract_plain_text

        off: dict[str, Any] = {"alt_texts": False, "list_bullets": False, "comments": False, "post_meta": False}
        if text := extract_plain_text(html, main_content=True, **off).strip():
            return text
    import trafilatura

    return trafilatura.extract(html, include_comments=False) or ""


def _decode(body: bytes, content_type: str | None) -> str:
    """In the charset that the BOM, the HTTP header or the page declares, as browsers do."""
    from w3lib.encoding import html_to_unicode

    return html_to_unicode(content_type, body)[1]


def read_html(content: IO[bytes], span: Span, options: Options) -> Records:
    yield None, Text(main_text(_decode(read_all(content, span), None), options.extractor))


def read_warc(content: IO[bytes], span: Span, options: Options) -> Records:
    """A crawl's responses and conversions; its requests and metadata are no documents."""
    from fastwarc.warc import ArchiveIterator

    for number, frame in enumerate(_frames(content, span), span.first):
        if isinstance(frame, Unreadable):
            yield number, frame
            continue
        try:
            record = next(ArchiveIterator(io.BytesIO(frame), parse_http=False, max_header_len=_HEADER_BYTES))
            if record.headers.get("WARC-Type") in ("response", "resource", "conversion"):
                yield number, _page(record, span, options)
        except (OSError, ValueError, StopIteration) as error:
            yield number, Unreadable(f"a damaged WARC record ({error})")


def _frames(content: IO[bytes], span: Span) -> Iterator[bytes | Unreadable]:
    """Each record's bytes. fastwarc would stop at a bad record, or skip it in silence; we find the next."""
    lost = False
    while line := content.readline(_HEADER_BYTES):
        if not line.startswith(b"WARC/"):
            if line.strip() and not lost:
                lost = True
                yield Unreadable("not a WARC record")
            continue
        header = line
        while line.strip() and len(header) < _HEADER_BYTES:
            header += (line := content.readline(_HEADER_BYTES))
        declared = _LENGTH.search(header)
        block = content.read(min(int(declared[1]), reader.MAX_RECORD_BYTES + 1)) if declared else b""
        lost = not declared or len(reader.within_limit(block, span)) < int(declared[1])
        yield Unreadable("the WARC record is cut off") if lost else header + block


def _page(record: Any, span: Span, options: Options) -> Record:
    content_type = record.headers.get("Content-Type", "")
    if record.is_http:
        record.parse_http(auto_decode="all", max_header_len=_HEADER_BYTES, quirks_mode=True)
        if record.http_headers.status_code != 200:
            return Dropped("http_status")
        content_type = record.http_headers.get("Content-Type", "")
    kind = (content_type or record.headers.get("WARC-Identified-Payload-Type", "text/html")).lower()
    url = record.headers.get("WARC-Target-URI", "").strip("<>")
    if not ("html" in kind or kind.startswith("text/plain")) or url.startswith("metadata:"):
        return Dropped("not_a_page")
    text = _decode(read_all(record.reader, span), content_type)
    fields = {"url": url, "date": record.headers.get("WARC-Date")}
    return Text(main_text(text, options.extractor) if "html" in kind else text, record.record_id, fields)


def cut_warc(file: File, size: int) -> list[Span]:
    """Crawls compress each record alone, so that they can be cut between any two."""
    from fastwarc.warc import ArchiveIterator

    if file.compression not in (None, "gzip"):
        return [Span(file)]
    starts = [(0, 1)]
    with storage.open_file(file.url) as content:
        with suppress(OSError):  # reading the last span will report the damage
            for number, record in enumerate(ArchiveIterator(content, parse_http=False), 1):
                if record.stream_pos - starts[-1][0] >= size:
                    starts.append((record.stream_pos, number))
        for start, _ in starts:
            content.seek(start)
            if not content.read(5).startswith(b"\x1f\x8b\x08" if file.compression else b"WARC/"):
                return [Span(file)]  # it was compressed as a whole
    stops = [start for start, _ in starts[1:]]
    return [Span(file, start, stop, first) for (start, first), stop in zip(starts, [*stops, None], strict=True)]

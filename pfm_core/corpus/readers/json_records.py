"""JSON lines, and JSON arrays."""

import codecs
import io
import re
from typing import IO, Any

from pydantic_core import from_json

from pfm_core import storage
from pfm_core.corpus.readers import reader
from pfm_core.corpus.readers.reader import Options, Record, Records, Span, Text, Unreadable, read_all, within_limit
from pfm_core.corpus.readers.streams import Damaged
from pfm_core.files import File

_ARRAY, _SPREAD_OBJECT = re.compile(rb"\s*\["), re.compile(rb"\s*\{[ \t]*[\r\n]")


def _line(content: IO[bytes], span: Span) -> bytes:
    return within_limit(content.readline(reader.MAX_RECORD_BYTES + 1), span)


def read_lines(content: IO[bytes], span: Span, options: Options) -> Records:
    for number, line in enumerate(iter(lambda: _line(content, span), b""), span.first):
        if line := line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, _parse(line)


def _parse(line: bytes) -> Record:
    try:
        record = from_json(line, cache_strings="keys")
    except ValueError as error:
        if b"\0" in line:
            return Unreadable("not UTF-8 text (UTF-16?); save the file as UTF-8")
        return Unreadable(f"not one JSON object in UTF-8 on one line ({str(error).partition(' at line')[0]})")
    return record if isinstance(record, dict) else Unreadable("not a JSON object; an array belongs in a .json file")


def read_any(content: IO[bytes], span: Span, options: Options) -> Records:
    """A `.json` file may hold an array, one object, or (as C4's do) JSON lines."""
    buffered: Any = io.BufferedReader(content)
    if buffered.peek(3).startswith(codecs.BOM_UTF8):
        buffered.read(3)
    if span.stop is None and _ARRAY.match(buffered.peek(100)):
        yield from _read_array(buffered)
    elif span.stop is None and _SPREAD_OBJECT.match(buffered.peek(100)):
        yield None, _parse(read_all(buffered, span))
    else:
        yield from read_lines(buffered, span, options)


def _read_array(content: IO[bytes]) -> Records:
    import ijson

    try:
        for number, item in enumerate(ijson.items(content, "item", use_float=True), 1):
            if isinstance(item, dict | str):
                yield number, item if isinstance(item, dict) else Text(item)
            else:
                yield number, Unreadable("neither a JSON object nor a string")
    except (ijson.JSONError, UnicodeDecodeError) as error:
        raise Damaged(f"not valid JSON in UTF-8: {str(error).splitlines()[0]}") from None


def cut_lines(file: File, size: int) -> list[Span]:
    if file.compression:
        return [Span(file)]
    spans, start, first = [], 0, 1
    with storage.open_file(file.url) as content:
        while block := content.read(size) + _line(content, Span(file)):
            spans.append(Span(file, start, start + len(block), first))
            start, first = start + len(block), first + block.count(b"\n")
    return spans


def cut_any(file: File, size: int) -> list[Span]:
    with storage.open_file(file.url) as content:
        head = content.read(100).removeprefix(codecs.BOM_UTF8)
    return [Span(file)] if _ARRAY.match(head) or _SPREAD_OBJECT.match(head) else cut_lines(file, size)

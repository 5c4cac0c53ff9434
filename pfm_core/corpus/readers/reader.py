"""What a reader is given, and what it yields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from pfm_core.errors import Mistake
from pfm_core.files import File

MAX_RECORD_BYTES = 256 << 20


@dataclass(frozen=True)
class Span:
    """A stretch of a file that can be read alone: bytes, or for a reader that `seeks`, its own units."""

    file: File
    start: int = 0
    stop: int | None = None
    first: int = 1  # the position in the file of the first record


@dataclass(frozen=True)
class Options:
    columns: tuple[str, ...] = ()  # those by which a table's header is known
    header: bool = True
    extractor: str = "resiliparse"


@dataclass(frozen=True)
class Text:
    """A record of a format that knows which part is the text."""

    text: str
    id: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Unreadable:
    cause: str


@dataclass(frozen=True)
class Dropped:
    """A sound record that is no document, such as an image in a crawl."""

    reason: str


Record = dict[str, Any] | Text | Unreadable | Dropped
# With its line, row or archive member. A file that is one record has no position.
Records = Iterator[tuple[int | str | None, Record]]


def whole(file: File, size: int) -> list[Span]:
    return [Span(file)]


@dataclass(frozen=True)
class Reader:
    read: Callable[[IO[bytes], Span, Options], Records]
    cut: Callable[[File, int], list[Span]] = whole  # into spans of about so many bytes
    seeks: bool = False


def within_limit(record: bytes, span: Span) -> bytes:
    if len(record) > MAX_RECORD_BYTES:
        limit = MAX_RECORD_BYTES >> 20
        raise Mistake(f"{span.file.url} holds a record of over {limit} MB, the limit for one document. Split it.")
    return record


def read_all(content: IO[bytes], span: Span) -> bytes:
    """Asking for the limit at once would allocate that much for each small file."""
    data = bytearray()
    while len(data) <= MAX_RECORD_BYTES and (block := content.read(1 << 18)):
        data += block
    return within_limit(bytes(data), span)

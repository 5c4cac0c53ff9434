"""CSV and TSV files as data sets and spreadsheets write them."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from pfm_core.corpus.readers import reader
from pfm_core.corpus.readers.reader import Options, Records, Span, Unreadable
from pfm_core.fields import key_of

SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # likeliest first
_SAMPLE = 16 << 20  # characters from which the separator and the quoting are told
_PREAMBLE = 20  # rows in which to look for the header, below any title
_NOT_UTF8 = re.compile("[\udc80-\udcff]")

Row = tuple[int, list[str] | Unreadable]  # with its line


def read(content: IO[bytes], span: Span, options: Options) -> Records:
    """Each row by column name. The header is the first row that has all the columns in `options`."""
    csv.field_size_limit(reader.MAX_RECORD_BYTES)
    text = io.TextIOWrapper(content, "utf-8-sig", "surrogateescape", newline="")
    sample = io.StringIO(text.read(_SAMPLE) + text.readline(reader.MAX_RECORD_BYTES), newline="").readlines()
    start = _find_start(sample, SEPARATORS[span.file.extension], options.columns)
    if isinstance(start, Unreadable):
        yield None, start
        return
    separator, first = start
    sample = sample[first - 1 :]
    quoted = separator != "\t" or _is_quoted(sample)
    rest = iter(lambda: text.readline(reader.MAX_RECORD_BYTES + 1), "")
    spaced = separator != "\t" and f"{separator} " in "".join(sample[:1]) and options.header  # as in `id, text`

    keys: list[str] = []
    for line, cells in _rows(itertools.chain(sample, rest), separator, quoted, first, skipinitialspace=spaced):
        if isinstance(cells, Unreadable):
            yield line, cells
            continue
        if not keys:
            names = cells if options.header else [""] * len(cells)
            if twice := [name for name in options.columns if names.count(_column(names, name) or name) > 1]:
                yield line, Unreadable(f"there are two columns named '{twice[0]}'; rename one")
                return
            keys = [name if name and names.count(name) == 1 else f"#{index}" for index, name in enumerate(names)]
            if options.header:
                continue
        if len(cells) < len(keys) or any(cells[len(keys) :]):
            yield line, Unreadable(f"{len(cells)} columns, where the first row has {len(keys)}")
        else:
            yield line, {key: cell.replace("\r\n", "\n") for key, cell in zip(keys, cells, strict=False)}


def _column(cells: list[str], name: str) -> str | None:
    """A `name` such as `a or b` is met by either."""
    found = (key_of(dict.fromkeys(cells), each) for each in (name, *name.split(" or ")))
    return next((key for key in found if key is not None), None)


def _rows(lines: Iterable[str], separator: str, quoted: bool, first: int = 1, **dialect: Any) -> Iterator[Row]:
    """The rows that aren't empty."""
    dialect = {"quoting": csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, "strict": True} | dialect
    rows = csv.reader(lines, delimiter=separator, **dialect)
    while True:
        line = first + rows.line_num
        try:
            cells = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            yield (
                line,
                Unreadable(f"a quoted cell is not closed properly by line {first + rows.line_num - 1} ({error})"),
            )
            continue
        if any(not cell.isascii() and _NOT_UTF8.search(cell) for cell in cells):
            yield line, Unreadable("not UTF-8; save the file as UTF-8")
        elif any(map(str.strip, cells)):
            yield line, cells


def _find_start(sample: list[str], separators: str, names: Sequence[str]) -> tuple[str, int] | Unreadable:
    """The separator, and the line of the table's first row."""
    if sample and "\0" in sample[0]:
        return Unreadable("not UTF-8 text (UTF-16?); save the file as UTF-8")
    heads = {}
    for separator in separators:
        rows = itertools.islice(_rows(sample, separator, quoted=True, strict=False), _PREAMBLE)
        heads[separator] = [(line, cells) for line, cells in rows if isinstance(cells, list)]
    ranked = sorted(heads, key=lambda each: not all(len(cells) > 1 for _, cells in heads[each][-3:]))
    for separator in ranked:
        for line, cells in heads[separator]:
            if all(_column(cells, name) is not None for name in names):
                return separator, line
    if not heads[ranked[0]]:
        return ranked[0], 1
    found = max((cells for _, cells in heads[ranked[0]]), key=len)
    missing = next(name for name in names if _column(found, name) is None)
    return Unreadable(f"no column '{missing}' (columns found: {', '.join(found):.200})")


def _is_quoted(lines: list[str]) -> bool:
    """Many TSV files, such as GLUE's, don't quote: read as CSV, a stray quote would swallow rows in silence."""
    plain = [cells for _, cells in _rows(lines, "\t", quoted=False)]
    quoted = [cells for _, cells in _rows([*lines, '"'], "\t", quoted=True)][:-1]  # the sample may end in a cell
    if any(isinstance(cells, Unreadable) and "quoted" in cells.cause for cells in quoted):
        return False
    return len(quoted) == len(plain) or len({len(cells) for cells in plain if isinstance(cells, list)}) > 1

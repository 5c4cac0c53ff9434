"""CSV and TSV files as data sets and spreadsheets write them."""

import csv
import io
import itertools
from collections.abc import Iterator

from pfm_core.corpus.readers import MAX_RECORD_BYTES, Span, Unreadable, read_text
from pfm_core.errors import Mistake
from pfm_core.fields import key_of
from pfm_core.files import File

SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # likeliest first
_PREAMBLE = 20  # rows in which to look for the header, below any title

Row = tuple[int, list[str]]  # with its line


def read_delimited(file: File, names: list[str], header: bool) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row by column name. The header is the first row that has all of `names`."""
    [(_, text)] = read_text(Span(file))
    if isinstance(text, Unreadable):
        raise Mistake(f"{file.url}: {text.cause}.")
    assert isinstance(text, str)
    csv.field_size_limit(MAX_RECORD_BYTES)
    separator, start = _find_start(file, text, names)
    rows = _split(file, text, separator, start)
    if not rows:
        return
    width = len(rows[0][1])
    keys = rows.pop(0)[1] if header else [""] * width
    for name in names:
        if keys.count(key_of(dict.fromkeys(keys), name) or name) > 1:
            raise Mistake(f"{file.url} has two columns named '{name}'. Rename one.")
    keys = [key if key and keys.count(key) == 1 else f"#{index}" for index, key in enumerate(keys)]
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise Mistake(f"{file.url}:{line}: {len(cells)} columns, where the first row has {width}.")
        yield line, dict(zip(keys, cells, strict=False))


def _rows(text: str, separator: str, start: int = 0, quoted: bool = True, strict: bool = False) -> Iterator[Row]:
    """The rows that aren't empty, from line `start` on."""
    lines = itertools.islice(io.StringIO(text, newline=""), max(start - 1, 0), None)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=strict)  # type: ignore[arg-type]
    line = first = max(start, 1)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = first + reader.line_num
    except csv.Error as error:
        raise csv.Error(f"{line}: a quoted cell is not closed properly ({error})") from None


def _find_start(file: File, text: str, names: list[str]) -> tuple[str, int]:
    """The separator, and the line of the table's first row."""
    heads = {each: list(itertools.islice(_rows(text, each), _PREAMBLE)) for each in SEPARATORS[file.extension]}
    ranked = sorted(heads, key=lambda each: not all(len(cells) > 1 for _, cells in heads[each][-3:]))
    for separator in ranked:
        for line, cells in heads[separator]:
            if all(key_of(dict.fromkeys(cells), name) is not None for name in names):
                return separator, line
    if not heads[ranked[0]]:
        return ranked[0], 1
    found = max((cells for _, cells in heads[ranked[0]]), key=len)
    missing = next(name for name in names if key_of(dict.fromkeys(found), name) is None)
    raise Mistake(f"{file.url}: no column '{missing}' (columns found: {', '.join(found):.200}). Set `columns`.")


def _split(file: File, text: str, separator: str, start: int) -> list[Row]:
    """Many TSV files, such as GLUE's, don't quote: read as CSV, a stray quote would swallow rows in silence."""
    plain = list(_rows(text, separator, start, quoted=False))
    plain_fits = separator == "\t" and len({len(cells) for _, cells in plain}) == 1
    try:
        quoted = list(_rows(text, separator, start, strict=True)) if '"' in text else plain
    except csv.Error as error:
        if separator == "\t":
            return plain
        raise Mistake(f"{file.url}:{error}.") from None
    return plain if plain_fits and len(quoted) != len(plain) else quoted

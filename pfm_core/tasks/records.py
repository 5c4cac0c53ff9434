"""A task file's records. Unlike in a corpus, a bad one is an error: a score must count every example."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pfm_core.corpus.readers import READERS, Options, Span, Text, Unreadable, read_span
from pfm_core.errors import Mistake
from pfm_core.files import File

Records = Iterator[tuple[int | str, dict[str, Any]]]  # each with its line

_CONLLU = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_TITLE_LINES = 4  # before which a line of words that is no example is a title or header


def of_table(file: File, names: Sequence[str], header: bool) -> Records:
    if file.extension not in READERS:
        raise Mistake(f"Cannot read {file.url}: task files end with {', '.join(READERS)}, or have a `layout`.")
    for line, record in read_span(Span(file), Options(tuple(names), header)):
        if isinstance(record, Unreadable):
            raise Mistake(f"{file.url}:{line or 1}: {record.cause}.")
        if isinstance(record, dict | Text):
            yield line or 1, record if isinstance(record, dict) else {"text": record.text}


def lines(file: File) -> list[str]:
    as_text = replace(file, name=f"lines.txt{os.path.splitext(file.name)[1] * bool(file.compression)}")
    [(_, record)] = of_table(as_text, (), False)
    return str(record["text"]).split("\n")


def of_lines(file: File) -> Records:
    return ((number, {"text": line}) for number, line in enumerate(lines(file), 1) if line.strip())


def of_words(file: File, roles: Sequence[str]) -> Records:
    """An example on each line. One that begins with # is a comment, and one that begins with : names a section."""
    begun = False
    for number, line in enumerate(lines(file), 1):
        separator = next((mark for mark in "\t;," if mark in line), " ")
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator), []) if cell.strip()]
        if not cells or cells[0].startswith(("#", ":")) or [cell.lower() for cell in cells] == list(roles):
            continue
        fits = len(cells) == len(roles)
        if (
            not begun
            and number < _TITLE_LINES
            and not (fits and (roles[-1] != "score" or re.match(r"[-.\d]", cells[-1])))
        ):
            continue
        if not fits:
            raise Mistake(
                f"{file.url}:{number}: a line should have {len(roles)} fields ({', '.join(roles)}), but this has "
                f"{len(cells)}. For another layout, set `columns`."
            )
        begun = True
        yield number, dict(zip(roles, cells, strict=True))


def of_conll(file: File, universal: bool) -> Records:
    """A word on each line, and an empty line after each sentence. A record has a list for each of the columns."""
    text = lines(file)
    tabs = any("\t" in line.strip() for line in text)
    rows = [
        [cell.strip() for cell in line.rstrip().split("\t" if tabs else None)] if line.strip() else [] for line in text
    ]
    [(width, _)] = Counter(len(cells) for cells in rows if cells and cells[0][:1] != "#").most_common(1) or [(0, 0)]
    names = _CONLLU if universal else tuple(f"#{index}" for index in range(width))

    sentence, first = list[list[str]](), 0
    for number, cells in enumerate([*rows, []], 1):
        # `#` is also a word, but then its line has all the columns.
        is_comment = cells and not sentence and cells[0][:1] == "#" and (len(cells) != width or "=" in cells[2:3])
        if is_comment or (cells and cells[0].startswith("-DOCSTART-")):
            continue
        if cells and len(cells) != len(names):
            raise Mistake(f"{file.url}:{number}: {len(cells)} columns, where other lines have {len(names)}.")
        if cells and (not universal or cells[0].isdecimal()):  # CoNLL-U also lists contractions and elided words
            first = first if sentence else number
            sentence.append(cells)
        elif sentence and not cells:
            found = [list(column) for column in zip(*sentence, strict=True)]
            usual = {"tokens": found[universal]} | ({"tags": found[3 if universal else -1]} if width > 1 else {})
            yield first, dict(zip(names, found, strict=True)) | usual
            sentence = []

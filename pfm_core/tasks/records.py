"""A task file's records. Unlike in a corpus, a bad one is an error: a score must count every example."""

import csv
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pfm_core import storage
from pfm_core.corpus.readers import READERS, Options, Span, Text, Unreadable, read_span
from pfm_core.errors import Mistake
from pfm_core.files import File
from pfm_core.plugins import load_function
from pfm_core.tasks import TASKS
from pfm_core.tasks.columns import names_in
from pfm_core.tasks.conll import sentences
from pfm_core.tasks.layouts import LAYOUTS, Layout
from pfm_core.tasks.settings import TaskFile

Records = Iterator[tuple[int | str, dict[str, Any]]]  # each with its line

_STRUCTURED = (".json", ".jsonl", ".ndjson", ".parquet")
_TITLE_LINES = 4  # before which a line of words that is no example is a title or header


def layout_of(file: File, settings: TaskFile) -> Layout:
    """Without a name, the one that such a file can only have."""
    task, extension = settings.task, file.extension
    if settings.layout:
        return LAYOUTS[settings.layout]
    if task == "tag" and extension == ".conllu":
        return LAYOUTS["conllu"]
    if task == "tag" and extension not in (*_STRUCTURED, ".csv"):
        by_name = any(map(names_in, settings.columns.values())) or "tokens" in lines(file)[0].lower().split("\t")
        return Layout(()) if by_name and extension == ".tsv" else LAYOUTS["conll"]
    if task == "answer-span" and extension in _STRUCTURED and not settings.map:
        return LAYOUTS["squad"]
    return (
        LAYOUTS["lines"] if extension == ".txt" and "text" in TASKS[task].roles and task != "perplexity" else Layout(())
    )


def of_file(file: File, settings: TaskFile, layout: Layout, names: Sequence[str]) -> Records:
    """After the user's function and the layout's. A table's header is the first row that has the `names`."""
    convert: list[Callable[[dict[str, Any]], Any]] = [layout.convert] if layout.convert else []
    if settings.map:
        path, _, name = settings.map.rpartition(":")
        convert.insert(0, load_function(storage.read(path), path, name, "map"))
    is_plain = not (settings.columns or convert or file.extension in _STRUCTURED)
    if layout.reader == "lines":
        found = of_lines(file)
    elif layout.reader:
        found = sentences(file.url, lines(file), universal=layout.reader == "conllu")
    elif is_plain and settings.task in ("analogy", "word-similarity"):
        found = _of_words(file, list(TASKS[settings.task].roles))
    else:
        header = next(each for each in (settings.header, layout.header, bool(names or convert)) if each is not None)
        found = _of_table(file, [] if convert else names, header)
    return functools.reduce(functools.partial(_converted, file.url), convert, found)


def _converted(url: str, found: Records, function: Callable[[dict[str, Any]], Any]) -> Records:
    """A record that gives several examples has them numbered, as in `1.17`."""
    who = f"map: {function.__name__}" if function.__module__.startswith("pfm_plugin") else "the layout"
    for line, record in found:
        try:
            made = function(record)
        except Exception as error:
            raise Mistake(f"{url}:{line}: {who} fails on this record with {type(error).__name__}: {error}") from None
        examples: Iterable[Any] = made if isinstance(made, list) else [made]
        for number, example in enumerate(examples, 1):
            if not isinstance(example, dict):  # a forgotten `return` would drop everything
                raise Mistake(f"{url}:{line}: {who} returned {made!r:.40}. Return a dict, or [] to skip a record.")
            yield f"{line}.{number}" if isinstance(made, list) and len(made) > 1 else line, example


def _of_table(file: File, names: Sequence[str], header: bool) -> Records:
    if file.extension not in READERS:
        raise Mistake(f"Cannot read {file.url}: task files end with {', '.join(READERS)}, or have a `layout`.")
    for line, record in read_span(Span(file), Options(tuple(names), header)):
        if isinstance(record, Unreadable):
            raise Mistake(f"{file.url}:{line or 1}: {record.cause}.")
        if isinstance(record, dict | Text):
            yield line or 1, record if isinstance(record, dict) else {"text": record.text}


def lines(file: File) -> list[str]:
    as_text = replace(file, name=f"lines.txt{os.path.splitext(file.name)[1] * bool(file.compression)}")
    [(_, record)] = _of_table(as_text, (), False)
    return str(record["text"]).split("\n")


def of_lines(file: File) -> Records:
    return ((number, {"text": line}) for number, line in enumerate(lines(file), 1) if line.strip())


def _of_words(file: File, roles: Sequence[str]) -> Records:
    """An example on each line. One that begins with # is a comment, and one that begins with : names a section."""
    begun = False
    for number, line in enumerate(lines(file), 1):
        separator = next((mark for mark in "\t;," if mark in line), " ")
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator), []) if cell.strip()]
        if not cells or cells[0].startswith(("#", ":")) or [cell.lower() for cell in cells] == list(roles):
            continue
        fits = len(cells) == len(roles)
        is_example = fits and (roles[-1] != "score" or re.match(r"[-.\d]", cells[-1]))
        if not (begun or is_example) and number < _TITLE_LINES:
            continue
        if not fits:
            raise Mistake(
                f"{file.url}:{number}: a line should have {len(roles)} fields ({', '.join(roles)}), but this has "
                f"{len(cells)}. For another layout, set `columns`."
            )
        begun = True
        yield number, dict(zip(roles, cells, strict=True))

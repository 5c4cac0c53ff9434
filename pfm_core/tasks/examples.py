"""Read a task file's examples. Unlike in a corpus, a bad row is an error: a score must count every example."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pfm_core.corpus.readers import READERS, Options, Span, Text, Unreadable, read_span
from pfm_core.errors import Mistake
from pfm_core.fields import MISSING, lookup
from pfm_core.files import File, one_file
from pfm_core.tasks import TASKS, Examples, Task
from pfm_core.tasks.settings import Column, Evaluate, TaskFile

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_LINES = (".txt", ".tsv", ".csv")  # the files that a task's own parser reads
_TITLE_LINES = 4  # before which a line that is no example is a title or header


def read_examples(url: str, settings: TaskFile) -> Examples:
    task, file = TASKS[settings.task], one_file(url)
    if task.parse and not settings.columns and file.extension in _LINES:
        return _parsed(file, task)
    columns = {role: settings.columns.get(role, role) for role in task.roles}
    names = [name for column in columns.values() for name in _names(column)]
    examples = Examples(url, [], {role: [] for role in columns})
    for line, record in _records(file, names, settings.header):
        examples.lines.append(line)
        for role, column in columns.items():
            examples.columns[role].append(_value(record, column, f"{url}:{line}"))
    if not examples:
        raise Mistake(f"{url} holds no examples.")

    if "label" in columns:
        labels = examples.columns["label"] = [label.strip() for label in examples.columns["label"]]
        if "" in labels:
            raise Mistake(f"{url}:{examples.lines[labels.index('')]}: the label is empty.")
        if not names and settings.header is None and labels.count(labels[0]) == 1:
            raise Mistake(
                f"{url}: only the first row has the label '{labels[0]}', so it may be a header. "
                "Set `header: true` or `header: false`."
            )
    return examples


def read_texts(settings: Evaluate) -> list[str]:
    """A task file's texts, where a plain text file has one on each line that isn't blank."""
    if (file := one_file(settings.data)).extension != ".txt":
        return read_examples(settings.data, settings).columns["text"]
    if not (texts := [line for line in _lines(file) if line.strip()]):
        raise Mistake(f"{file.url} holds no text.")
    return texts


def _lines(file: File) -> list[str]:
    as_text = replace(file, name=f"lines.txt{os.path.splitext(file.name)[1] * bool(file.compression)}")
    [(_, record)] = read_span(Span(as_text), Options())
    if not isinstance(record, Text):
        raise Mistake(f"{file.url}: {getattr(record, 'cause', 'it is no text')}.")
    return record.text.split("\n")


def _parsed(file: File, task: Task) -> Examples:
    assert task.parse
    examples = Examples(file.url, [], {role: [] for role in task.roles})
    for number, line in enumerate(_lines(file), 1):
        try:
            values = task.parse(line)
        except ValueError as error:
            if not examples and number < _TITLE_LINES:
                continue
            raise Mistake(f"{file.url}:{number}: {error}. For another layout, set `columns`.") from None
        if values and [value.lower() for value in values] != list(task.roles):
            examples.lines.append(number)
            for column, value in zip(examples.columns.values(), values, strict=True):
                column.append(value)
    if not examples:
        raise Mistake(f"{file.url} holds no examples.")
    return examples


def _names(column: Column) -> list[str]:
    if isinstance(column, list):
        return [name for part in column for name in _names(part)]
    return [] if isinstance(column, int) else _PLACEHOLDER.findall(column) or [column]


def _records(file: File, names: list[str], header: bool | None) -> Iterator[tuple[int | str, dict[str, Any]]]:
    if file.extension not in READERS:
        raise Mistake(f"Cannot read {file.url}: task files end with {', '.join(READERS)}.")
    for line, record in read_span(Span(file), Options(tuple(names), bool(names) if header is None else header)):
        if isinstance(record, Unreadable):
            raise Mistake(f"{file.url}:{line or 1}: {record.cause}.")
        if isinstance(record, dict | Text):
            yield line or 1, record if isinstance(record, dict) else {"text": record.text}


def _value(record: dict[str, Any], column: Column, where: str) -> str:
    if isinstance(column, list):
        return "\n".join(_value(record, part, where) for part in column)
    if isinstance(column, str) and "{" in column and _PLACEHOLDER.search(column):
        return _PLACEHOLDER.sub(lambda match: _value(record, match[1], where), column)
    value = lookup(list(record.values()) if isinstance(column, int) else record, str(column))
    if value is MISSING:
        raise Mistake(f"{where}: no column '{column}' (columns found: {', '.join(record)}). Set `columns`.")
    if not isinstance(value, str | int | float) or value != value:
        raise Mistake(f"{where}: the column '{column}' holds {value!r:.40}, not a text or number.")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)

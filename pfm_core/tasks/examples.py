"""Read a task file's examples: by `columns`, a named layout, or the user's function."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.fields import lookup
from pfm_core.files import one_file
from pfm_core.tasks import TASKS, records
from pfm_core.tasks.columns import Column, find, names_in
from pfm_core.tasks.conversations import is_null
from pfm_core.tasks.layouts import LAYOUTS, Layout
from pfm_core.tasks.settings import TaskFile


@dataclass(frozen=True)
class Examples:
    """Column by column. An optional column that some examples lack has None for those."""

    file: str
    lines: list[int | str]
    columns: dict[str, list[Any]]
    answered: bool = True  # whether answers were looked for

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, role: str) -> list[Any]:
        return self.columns[role]

    def __add__(self, other: "Examples") -> "Examples":
        roles = {**self.columns, **other.columns}
        return Examples(self.file, self.lines + other.lines, {role: self.get(role) + other.get(role) for role in roles})

    def get(self, role: str) -> list[Any]:
        return self.columns.get(role) or [None] * len(self)

    def take(self, indices: Sequence[int]) -> "Examples":
        columns = {role: [column[index] for index in indices] for role, column in self.columns.items()}
        return replace(self, lines=[self.lines[index] for index in indices], columns=columns)

    def having(self, **columns: list[Any]) -> "Examples":
        return replace(self, columns=self.columns | columns)

    def mistake(self, index: int, message: str) -> Mistake:
        return Mistake(f"{self.file}:{self.lines[index]}: {message}")


def read_examples(url: str, settings: TaskFile, answered: bool = True) -> Examples:
    """`settings.labels` must belong to this file."""
    from pfm_core.tasks.task import task_of

    labels = labels_file(url, settings) if answered else None
    [examples] = stream_examples(url, settings, answered and not labels)
    examples = _with_answers(examples, labels, settings) if labels else examples
    if not answered:
        return examples
    if settings.task == "classify" and settings.header is None and not labels:
        _refuse_header(examples, settings)
    return task_of(settings).settled(examples)


def stream_examples(url: str, settings: TaskFile, answered: bool, size: int | None = None) -> Iterator[Examples]:
    """`size` at a time."""
    kind, layout = TASKS[settings.task], records.layout_of(one_file(url), settings)
    columns = _columns(settings, layout)
    with_answers = answered and not settings.reward
    wanted = {role: columns.get(role, role) for role in kind.roles if with_answers or role != kind.answer}
    optional = set(kind.optional) - columns.keys()
    usual = {role: each for role, each in kind.usual.items() if role not in columns}
    headed = wanted | {role: " or ".join(each.names) for role, each in usual.items()}
    names = [name for role, column in headed.items() if role not in optional for name in names_in(column)]

    def cell(record: dict[str, Any], role: str) -> Any:
        if role in usual:
            value = usual[role].find(record)
        else:
            value = lookup(record, role, None) if role in optional else find(record, wanted[role])
        if is_null(value) and role in kind.optional:
            return None
        if value is None and role in usual:
            raise KeyError(headed[role])
        return kind.roles[role](value)

    def example(line: int | str, record: dict[str, Any]) -> Iterator[Any]:
        for role in wanted:
            try:
                yield cell(record, role)
            except KeyError as error:
                found = f"columns found: {', '.join(map(str, record)):.200}"
                raise Mistake(f"{url}:{line}: no column '{error.args[0]}' ({found}). Set `columns`.") from None
            except ValueError as error:
                raise Mistake(f"{url}:{line}: the {role} {error}.") from None
        yield None if (name := lookup(record, "id", None)) is None else str(name)
        yield record if settings.reward_function else None

    rows = ((line, *example(line, record)) for line, record in records.of_file(one_file(url), settings, layout, names))
    if not (batch := list(itertools.islice(rows, size))):
        raise Mistake(f"{url} holds no examples.")
    while batch:
        lines, *values = map(list, zip(*batch, strict=True))
        found = zip([*wanted, "id", "record"], values, strict=True)
        kept = {role: each for role, each in found if role in wanted.keys() - optional or any(each)}
        yield Examples(url, lines, kept, answered)
        batch = list(itertools.islice(rows, size))


def labels_file(url: str, settings: TaskFile) -> str | None:
    """The file that holds the answers, if there is one."""
    if settings.labels or not (ending := LAYOUTS[settings.layout].labels if settings.layout else None):
        return settings.labels
    folder, _, name = url.rpartition("/")
    beside = (each for each in storage.names(folder) if each.startswith(name.partition(".")[0] + ending))
    return next((f"{folder}/{each}" for each in beside), None)


def columns_by_name(settings: TaskFile) -> dict[str, Column]:
    """Where another file in this layout has its inputs, as far as names say so."""
    layout = LAYOUTS[settings.layout] if settings.layout else Layout(())
    columns = {} if layout.convert or settings.map else _columns(settings, layout)
    columns.pop(TASKS[settings.task].answer or "", None)
    return {role: column if names_in(column) else role for role, column in columns.items()}


def _columns(settings: TaskFile, layout: Layout) -> dict[str, Column]:
    """Two columns for a text that can be a pair are one."""
    columns = {**layout.columns, **settings.columns}
    if "messages" in columns:
        columns["prompt"] = columns.pop("messages")
    both, takes_pair = columns.get("text"), "text_pair" in TASKS[settings.task].roles.keys() - settings.columns
    if takes_pair and isinstance(both, list) and len(both) == 2:
        columns |= {"text": both[0], "text_pair": both[1]}
    return columns


def _refuse_header(examples: Examples, settings: TaskFile) -> None:
    """Where all columns are given by position, nothing else tells a header from an example."""
    by_position = "label" in settings.columns and not any(map(names_in, settings.columns.values()))
    if by_position and examples["label"].count(first := examples["label"][0]) == 1 and isinstance(first, str):
        raise Mistake(
            f"{examples.file}: only the first row has the label '{first}', so it may be a header. "
            "Set `header: true` or `header: false`."
        )


def _with_answers(examples: Examples, url: str, settings: TaskFile) -> Examples:
    kind, answers = TASKS[settings.task], []
    assert kind.answer, "the settings admit `labels` only then"
    for line, record in records.of_lines(one_file(url)):
        try:
            answers.append(kind.roles[kind.answer](record["text"].strip()))
        except ValueError as error:
            raise Mistake(f"{url}:{line}: the {kind.answer} {error}.") from None
    if len(answers) != len(examples):
        raise Mistake(f"{url} has {len(answers):,} answers, but {examples.file} has {len(examples):,} examples.")
    return replace(examples.having(**{kind.answer: answers}), answered=True)

"""Read a task file's examples: by `columns`, a named layout, or the user's function."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.fields import key_of
from pfm_core.files import File, one_file
from pfm_core.plugins import load_function
from pfm_core.tasks import TASKS, records
from pfm_core.tasks.columns import Column, find, names_in
from pfm_core.tasks.layouts import LAYOUTS, Layout
from pfm_core.tasks.records import Records
from pfm_core.tasks.settings import TaskFile

_TABLES = (".json", ".jsonl", ".ndjson", ".parquet", ".csv")


@dataclass(frozen=True)
class Examples:
    """Column by column. An optional column that some examples lack has None for those."""

    file: str
    lines: list[int | str]
    columns: dict[str, list[Any]]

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
        return Examples(self.file, [self.lines[index] for index in indices], columns)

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
    kind, layout = TASKS[settings.task], layout_of(url, settings)
    columns = _columns(settings, layout)
    wanted = {role: columns.get(role, role) for role in kind.roles if answered or role != kind.answer}
    optional = set(kind.optional) - columns.keys()
    names = [name for role, column in wanted.items() if role not in optional for name in names_in(column)]

    def example(line: int | str, record: dict[str, Any]) -> Iterator[Any]:
        for role, column in wanted.items():
            try:
                absent = role in optional and record.get(key_of(record, role) or role) is None
                yield None if absent else kind.roles[role](find(record, column))
            except KeyError as error:
                found = f"columns found: {', '.join(map(str, record)):.200}"
                raise Mistake(f"{url}:{line}: no column '{error.args[0]}' ({found}). Set `columns`.") from None
            except ValueError as error:
                raise Mistake(f"{url}:{line}: the {role} {error}.") from None

    rows = ((line, *example(line, record)) for line, record in _records(one_file(url), settings, layout, names))
    if not (batch := list(itertools.islice(rows, size))):
        raise Mistake(f"{url} holds no examples.")
    while batch:
        lines, *values = map(list, zip(*batch, strict=True))
        found = dict(zip(wanted, values, strict=True))
        yield Examples(url, lines, {role: each for role, each in found.items() if role not in optional or any(each)})
        batch = list(itertools.islice(rows, size))


def layout_of(url: str, settings: TaskFile) -> Layout:
    """Without a name, the one that such a file can only have."""
    if settings.layout:
        return LAYOUTS[settings.layout]
    extension, by_name = one_file(url).extension, any(map(names_in, settings.columns.values()))
    if settings.task == "tag" and extension == ".conllu":
        return LAYOUTS["conllu"]
    if settings.task == "tag" and extension not in _TABLES and not by_name:
        is_table = extension == ".tsv" and "tokens" in records.lines(one_file(url))[0].lower().split("\t")
        return Layout(()) if is_table else LAYOUTS["conll"]
    if settings.task == "answer-span" and not settings.map and extension in _TABLES[:4]:
        return LAYOUTS["squad"]
    is_list = extension == ".txt" and list(TASKS[settings.task].roles)[0] == "text" and settings.task != "perplexity"  # noqa: RUF015
    return LAYOUTS["lines"] if is_list else Layout(())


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
    both = columns.get("text")
    if (
        isinstance(both, list)
        and len(both) == 2
        and "text_pair" in TASKS[settings.task].roles.keys() - settings.columns
    ):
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


def _records(file: File, settings: TaskFile, layout: Layout, names: list[str]) -> Records:
    convert: list[Callable[[dict[str, Any]], Any]] = [layout.convert] if layout.convert else []
    if settings.map:
        path, _, name = settings.map.rpartition(":")
        convert.insert(0, load_function(storage.read(path), path, name, "map"))
    found: Records
    if layout.reader:
        found = (
            records.of_lines(file) if layout.reader == "lines" else records.of_conll(file, layout.reader == "conllu")
        )
    elif settings.task in ("analogy", "word-similarity") and not (
        settings.columns or convert or file.extension in _TABLES[:4]
    ):
        found = records.of_words(file, list(TASKS[settings.task].roles))
    else:
        header = next(each for each in (settings.header, layout.header, bool(names or convert)) if each is not None)
        found = records.of_table(file, [] if convert else names, header)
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
    return examples.having(**{kind.answer: answers})

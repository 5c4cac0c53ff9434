"""Find a column's value in a record, and read it as a role needs it. A reader raises ValueError with what is wrong."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from pydantic import NonNegativeInt

from pfm_core.fields import MISSING, lookup

Column = NonNegativeInt | str | list[NonNegativeInt | str]

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_FLAGS = {"1": True, "true": True, "yes": True, "x": True, "0": False, "false": False, "no": False, "": False}


class Several(dict[str, Any]):
    """The values of a list of columns."""


def names_in(column: Column) -> list[str]:
    if isinstance(column, list):
        return [name for part in column for name in names_in(part)]
    return [] if isinstance(column, int) else _PLACEHOLDER.findall(column) or [column]


def find(record: dict[str, Any], column: Column) -> Any:
    """Raises KeyError with the name that the record lacks."""
    if isinstance(column, list):
        return Several({str(part): find(record, part) for part in column})
    if isinstance(column, str) and "{" in column and _PLACEHOLDER.search(column):
        return _PLACEHOLDER.sub(lambda match: text(find(record, match[1])), column)
    if (value := lookup(list(record.values()) if isinstance(column, int) else record, str(column))) is MISSING:
        raise KeyError(column)
    return value


def text(value: Any) -> str:
    """Several, such as the turns of a dialogue, are joined by lines."""
    if isinstance(value, str):
        return value
    if isinstance(value, Several | list):
        return "\n".join(map(text, _members(value)))
    if not isinstance(value, int | float) or value != value:
        raise ValueError(f"holds {value!r:.40}, not a text or number")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def name(value: Any) -> str:
    if not (found := text(value).strip()):
        raise ValueError("is empty")
    return found


def number(value: Any) -> float:
    """A comma may stand for the point, unless it could as well set thousands apart."""
    if re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", given := name(value)):
        raise ValueError(f"'{given}' may be a decimal or thousands; save the numbers without commas")
    with suppress(ValueError):
        if math.isfinite(found := float(given.replace(",", "."))):
            return found
    raise ValueError(f"'{given:.40}' is not a number")


def label(value: Any) -> str | list[str]:
    """One label, or a list of them. Of several columns, those that are marked give their names."""
    if isinstance(value, Several):
        flags = {key: text(cell).strip().lower() for key, cell in value.items()}
        for key in (key for key, flag in flags.items() if flag not in _FLAGS):
            raise ValueError(f"holds '{flags[key]:.40}' under '{key}', where 0 or 1 belongs")
        return [key for key, flag in flags.items() if _FLAGS[flag]]
    if isinstance(value := listed(value), list):
        return list(map(name, value))
    return re.sub(r"^(-?\d+)\.0$", r"\1", text(value).strip())  # as a column of floats is saved


def choices(value: Any) -> list[str]:
    """A table's last cells may be empty, for a question with fewer."""
    found = list(map(text, _members(listed(value))))
    while found and not found[-1].strip():
        found.pop()
    if len(found) < 2 or not all(map(str.strip, found)):
        raise ValueError("should be two or more texts, in a list or in a list of columns, and none empty")
    return found


def words(value: Any) -> list[str]:
    """A list, or a text with spaces between them."""
    if not (found := list(map(text, value)) if isinstance(value := listed(value), list) else text(value).split()):
        raise ValueError("are empty")
    return found


def references(value: Any) -> list[str]:
    """The answers that count as right."""
    if not (found := [each for each in map(text, _members(value)) if each.strip()]):
        raise ValueError("is empty")
    return found


def spans(value: Any) -> list[tuple[str, int | None]]:
    """Answers, each with its first character if that is given: as in SQuAD, as on the hub, or as plain texts."""
    if isinstance(value, dict) and isinstance(value.get("text"), list):
        starts = value.get("answer_start") or [None] * len(value["text"])
        value = [{"text": each, "answer_start": start} for each, start in zip(value["text"], starts, strict=True)]
    marked = (each if isinstance(each, dict) else {"text": each} for each in _members(value))
    found = ((text(each.get("text")), each.get("answer_start")) for each in marked)
    return [(answer, start if isinstance(start, int) else None) for answer, start in found if answer.strip()]


def _members(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, Several) else value if isinstance(value, list) else [value]


def listed(value: Any) -> Any:
    """A cell of a table holds a list as JSON, or as pandas writes it."""
    for parse in (json.loads, ast.literal_eval) if isinstance(value, str) and value[:1] + value[-1:] == "[]" else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return list(parse(value))
    return value

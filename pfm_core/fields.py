"""Look up a field of a record the way recipes name it."""

from typing import Any

MISSING: Any = object()


def key_of(record: dict[str, Any], name: str) -> str | None:
    """The record's key for `name`: itself, or else in another letter case."""
    if name in record:
        return name
    return next((key for key in record if key.strip().casefold() == name.casefold()), None)


def lookup(record: Any, path: str, default: Any = MISSING) -> Any:
    """The value at a name or dotted path."""
    if isinstance(record, dict) and (key := key_of(record, path)) is not None:
        return record[key]
    if isinstance(record, list) and path.isdecimal():
        return record[int(path)] if int(path) < len(record) else default
    first, dot, rest = path.partition(".")
    return lookup(lookup(record, first), rest, default) if dot else default

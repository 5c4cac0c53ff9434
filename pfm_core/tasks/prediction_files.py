"""Write a row for each example, as they come."""

import csv
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from pydantic_core import to_json

from pfm_core import storage
from pfm_core.errors import Mistake

Rows = Iterator[dict[str, Any]]
_ROW_GROUP = 16384


def _json_lines(file: IO[bytes], rows: Rows) -> None:
    file.writelines(to_json(row, inf_nan_mode="null") + b"\n" for row in rows)


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text that begins like a formula."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r")) else value


def _csv(file: IO[bytes], rows: Rows) -> None:
    text, first = io.TextIOWrapper(file, "utf-8-sig", newline=""), next(rows)
    table = csv.DictWriter(text, list(first), extrasaction="ignore")
    table.writeheader()
    table.writerows({key: _cell(value) for key, value in row.items()} for row in itertools.chain([first], rows))
    text.detach()


def _parquet(file: IO[bytes], rows: Rows) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    batches = iter(lambda: [row | {"line": str(row["line"])} for row in itertools.islice(rows, _ROW_GROUP)], [])
    first = pa.Table.from_pylist(next(batches))
    # A column that is empty so far holds texts or labels.
    texts = {pa.null(): pa.string(), pa.list_(pa.null()): pa.list_(pa.string())}
    schema = pa.schema([field.with_type(texts.get(field.type, field.type)) for field in first.schema])
    with pq.ParquetWriter(file, schema) as writer:
        writer.write_table(first.cast(schema))
        for batch in batches:
            writer.write_table(pa.Table.from_pylist(batch, schema))


_WRITERS: dict[str, Callable[[IO[bytes], Rows], None]] = {".jsonl": _json_lines, ".csv": _csv, ".parquet": _parquet}


def check_destination(destination: str, inputs: Iterable[str | None]) -> None:
    if os.path.splitext(destination)[1].lower() not in _WRITERS:
        raise Mistake(f"Cannot write predictions to {destination}: end the name with {', '.join(_WRITERS)}.")
    if os.path.realpath(destination) in (os.path.realpath(each) for each in inputs if each):
        raise Mistake(f"{destination} holds the examples. Write the predictions to another file.")


def write_predictions(destination: str, rows: Iterable[dict[str, Any]]) -> int:
    """Returns their number."""
    counter = itertools.count()
    with storage.writing(destination) as file:
        _WRITERS[os.path.splitext(destination)[1].lower()](file, (row for row, _ in zip(rows, counter, strict=False)))
    return next(counter)

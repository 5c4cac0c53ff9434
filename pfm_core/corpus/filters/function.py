"""The user's own function."""

from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from pfm_core.errors import Mistake
from pfm_core.plugins import load_function


def measure(documents: pa.Table, source: bytes, file: str, name: str) -> dict[str, Any]:
    function, kept = load_function(source, file, name, "filter.function"), []
    for row in documents.to_pylist():
        call = f"filter.function: {name}, given the document '{row['id']}',"
        try:
            verdict = function(from_json(row.pop("fields") or "{}") | row)
        except Exception as error:
            raise Mistake(f"{call} raised {type(error).__name__}: {error}") from None
        if not isinstance(verdict, bool | np.bool_):  # a forgotten `return` would drop everything
            raise Mistake(f"{call} returned {verdict!r:.40}. Return True to keep a document, or False.")
        kept.append(bool(verdict))
    return {"function": kept}

"""The user's own function. Its source travels with the work, so that workers need no shared disk."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from pfm_core import storage
from pfm_core.errors import Mistake, suggest


@functools.cache
def load_function(source: bytes, file: str, name: str) -> Callable[[dict[str, Any]], Any]:
    module = types.ModuleType(f"pfm_plugin_{storage.digest(source)}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # where dataclasses look for it
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        raise Mistake(f"filter.function: {file} does not load: {type(error).__name__}: {error}") from None
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise Mistake(f"filter.function: {file} has no function '{name}'. {suggest(name, functions)}")
    function: Callable[[dict[str, Any]], Any] = functions[name]
    return function


def measure(documents: pa.Table, source: bytes, file: str, name: str) -> dict[str, Any]:
    function, kept = load_function(source, file, name), []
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

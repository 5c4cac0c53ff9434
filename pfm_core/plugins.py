"""A function in a user's file. Its source travels with the work, so that workers need no shared disk."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake, suggest


@functools.cache
def load_function(source: bytes, file: str, name: str, setting: str) -> Callable[[dict[str, Any]], Any]:
    module = types.ModuleType(f"pfm_plugin_{storage.digest(source)}")
    module.__file__ = file
    sys.modules[module.__name__] = module  # where dataclasses look for it
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        raise Mistake(f"{setting}: {file} does not load: {type(error).__name__}: {error}") from None
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise Mistake(f"{setting}: {file} has no function '{name}'. {suggest(name, functions)}")
    function: Callable[[dict[str, Any]], Any] = functions[name]
    return function

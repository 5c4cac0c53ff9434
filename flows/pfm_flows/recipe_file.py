"""Read a recipe from YAML, and say where it is wrong."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_flows.recipe import Recipe

Place = tuple[str, ...]  # keys, from the top down
Overrides = Mapping[str, Any] | Sequence[str]  # {"a.b": value}, or "a.b=value" as on the command line


def load_recipe(path: str | os.PathLike[str], overrides: Overrides = ()) -> Recipe:
    file = os.fspath(path)
    content, lines = _parse(file)
    origins = {place: f"{file}:{line}" for place, line in lines.items()}
    for key, value in assignments(overrides).items():
        place = tuple(key.split("."))
        content = _with(content, place, value)
        for depth in range(1, len(place)):
            origins.setdefault(place[:depth], "--set")
        origins = {known: at for known, at in origins.items() if known[: len(place)] != place} | {place: "--set"}
    content.setdefault("name", re.sub(r"[^\w-]", "-", Path(file).stem))
    try:
        return Recipe.model_validate(content, context={"folder": os.path.dirname(located(file))})
    except ValidationError as error:
        raise Mistake(explain(error, origins, file)) from None


def located(path: str | os.PathLike[str]) -> str:
    """A recipe's URL, or its path from the root."""
    return os.path.abspath(path) if storage.is_local(os.fspath(path)) else os.fspath(path)


def explain(error: ValidationError, origins: Mapping[Place, str], otherwise: str) -> str:
    """A line for each mistake: where it is, its keys, and what is wrong."""
    lines: dict[Place, str] = {}
    for problem in error.errors():
        # pydantic also lists the members of a union among the keys, as in `int` or `list[str]`.
        keys = [str(key) for key in problem["loc"] if not re.search(r"\[.*\]|^(constrained-)?(int|str)$", str(key))]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if problem["type"] == "unknown_key":
            keys.append(str(problem["ctx"]["key"]))
        elif problem["type"] == "missing":
            message = "is missing"
        elif problem["type"] in ("model_type", "dict_type"):
            message = f"should hold keys and values, not {problem['input']!r}"
        elif problem["type"] != "value_error":
            message += f", not {problem['input']!r}"
        elif not keys and (named := re.match(r"([\w.-]+): (.*)", message)):  # from a check across sections
            keys, message = named[1].split("."), named[2]
        places = (tuple(keys[:depth]) for depth in range(len(keys), 0, -1))
        origin = next((origins[place] for place in places if place in origins), otherwise)
        line = ": ".join(filter(None, [origin, ".".join(keys), message]))
        lines.setdefault(tuple(keys), line if line.endswith((".", "?")) else f"{line}.")
    return "\n".join(lines.values())


def _parse(file: str) -> tuple[dict[str, Any], dict[Place, int]]:
    try:
        text = storage.read(file)
        content, tree = yaml.safe_load(text), yaml.compose(text)
    except OSError as error:
        raise Mistake(
            f"Cannot read the recipe {file}: {error.strerror or 'it does not exist'}. `pfm init` writes one."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise Mistake(f"{file}:{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise Mistake(f"{file} is not text in UTF-8.") from None
    if not isinstance(content or {}, dict):
        raise Mistake(f"{file} is not a recipe: it should hold keys, such as `sources`.")
    lines: dict[Place, int] = {}
    for place, line in _places(tree, ()):
        if place in lines:  # YAML would keep the last in silence
            raise Mistake(f"{file}:{line}: {'.'.join(place)}: already set on line {lines[place]}.")
        lines[place] = line
    return {key: value for key, value in (content or {}).items() if value is not None}, lines


def _places(node: yaml.Node | None, above: Place) -> Iterator[tuple[Place, int]]:
    if isinstance(node, yaml.MappingNode) and len(above) < 8:  # an alias can make the tree endless
        for key, value in node.value:
            yield (*above, key.value), key.start_mark.line + 1
            yield from _places(value, (*above, key.value))


def assignments(overrides: Overrides) -> dict[str, Any]:
    return dict(overrides if isinstance(overrides, Mapping) else map(_assignment, overrides))


def _assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise Mistake(f"--set {text}: write a key and its value, as in `--set pretrain.tokens=20M`.")
    try:
        return key.strip(), yaml.safe_load(value)
    except yaml.YAMLError:
        return key.strip(), value  # such as a glob


def _with(content: Any, place: Place, value: Any) -> dict[str, Any]:
    """A copy, since YAML's aliases share their content."""
    section = content if isinstance(content, dict) else {"path": content} if isinstance(content, str) else {}
    key, *rest = place
    return {**section, key: _with(section.get(key), tuple(rest), value) if rest else value}

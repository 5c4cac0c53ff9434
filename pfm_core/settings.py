"""What all settings share. Modules of settings import nothing heavy, so that a recipe loads at once."""

import os
import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError

from pfm_core.errors import suggest


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, serialize_by_alias=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if given is None:  # a section with nothing under it
            return {}
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                context = {"key": key, "hint": suggest(str(key), known)}
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", context)
        return given


def _count(given: Any) -> Any:
    if isinstance(given, bool):
        raise ValueError("should be a number")
    if not isinstance(given, str):
        return given
    match = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?\d\d?)?) *([kmbt]?)", given.strip().lower())
    if not match:
        raise ValueError(f"'{given}' is not a count such as 20M, 20000k, 2e7 or 20_000_000")
    return Decimal(match[1].replace("_", "")) * 1000 ** " kmbt".index(match[2] or " ")


def locate(given: str, info: ValidationInfo) -> str:
    if "://" in given:
        return given.removeprefix("file://").rstrip("/")
    path = os.path.join((info.context or {}).get("folder", ""), os.path.expanduser(given))
    scheme, is_url, rest = path.partition("://")
    return f"{scheme}://{os.path.normpath(rest)}" if is_url else os.path.abspath(path)


def model_name(given: str, info: ValidationInfo) -> str:
    location = locate(given, info)
    return location if os.path.exists(location) or given.startswith((".", "~")) else given


def _function(given: str, info: ValidationInfo) -> str:
    file, _, name = given.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"'{given}' should name a file and a function in it, as in mine.py:function")
    return f"{locate(file, info)}:{name}"


Function = Annotated[str, AfterValidator(_function)]
Listed = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
"""For a list, of which one entry can stand alone."""
Count = Annotated[int, BeforeValidator(_count), Field(gt=0)]
Location = Annotated[str, Field(min_length=1), AfterValidator(locate)]
"""A URL, or a path that starts at the `folder` in the validation context."""
ModelName = Annotated[str, Field(min_length=1), AfterValidator(model_name)]
"""The location of a model's folder, or else its name on the hub."""

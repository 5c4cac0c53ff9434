"""Settings of the data stages."""

from typing import Any, Literal

from pydantic import Field, model_validator

from pfm_core.settings import Location, Settings


class Filter(Settings):
    preset: Literal["standard", "none"] = "standard"
    """`standard` drops only what is junk in any language; `none` keeps everything."""


class Source(Settings):
    path: Location
    """A file, folder, glob or URL. A source that needs nothing else can be just this string."""
    text_field: str = "text"
    """The field, or dotted path, that holds a record's text."""
    id_field: str = "id"
    """The field that names a record. Without it, a record is named by its file and position."""
    weight: float = Field(1.0, gt=0)
    """A source's share of the training tokens is its size times its weight."""
    filter: Filter | None = None
    """Replaces the recipe's `filter` for this source."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str) else given


class Dedup(Settings):
    exact: bool = True
    """Drop a document whose text equals an earlier one's."""
    near: bool = True
    """Drop a document whose word 5-grams are mostly an earlier one's."""
    threshold: float = Field(0.8, ge=0.5, le=1)
    """The Jaccard similarity from which two documents are near-duplicates."""

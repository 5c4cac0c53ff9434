"""Settings of the data stages."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pfm_core.corpus.filters.rules import RULE_SETS, RULES
from pfm_core.errors import suggest
from pfm_core.settings import Function, Listed, Location, Settings

RuleSet = Literal["gopher_repetition", "gopher_quality", "c4", "fineweb"]
# YAML reads Norwegian's code, `no`, as false.
Language = Annotated[str, BeforeValidator(lambda code: "no" if code is False else str(code).lower())]


class C4(Settings):
    min_line_words: int = Field(3, ge=0)
    """A line with fewer words is removed."""
    max_word_length: int = Field(1000, gt=0)
    """A line with a longer word is removed."""
    terminal_punctuation: bool | None = None
    """Whether a line must end as a sentence does: by default yes, as in C4, but no in the `fineweb` preset."""


class Quality(Settings):
    good: Location | None = None
    """A file, folder or glob of documents like those to keep, from which to train a classifier."""
    bad: Location | None = None
    """The same, of documents like those to drop."""
    model: Location | None = None
    """A fastText model to use instead."""
    label: str | None = Field(None, coerce_numbers_to_str=True)
    """That model's label for a good document."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if {name for name, value in self if value} not in ({"good", "bad"}, {"model", "label"}):
            raise ValueError("give either `good` and `bad` examples, or a fastText `model` and its `label`")
        return self


class Filter(Settings):
    preset: Literal["standard", "fineweb", "none"] = "standard"
    """`standard` drops only what is junk in any language. `fineweb` adds FineWeb's recipe for English web pages:
    `languages: [en]`, all four `rules`, and `pii: redact`. `none` applies only what the other keys ask for."""
    languages: Annotated[list[Language], Listed] = []
    """Keep only documents in these languages, by fastText's codes."""
    rules: Annotated[list[RuleSet], Listed] = []
    """Rule sets to add: `gopher_repetition`, `gopher_quality`, `c4` and `fineweb`."""
    thresholds: dict[str, float | None] = {}
    """Another threshold for a [rule](filters.md#rules), by its name; `null` turns the rule off."""
    c4: C4 = C4()
    pii: Literal["redact", "keep"] | None = None
    """Whether to replace e-mail and public IP addresses; by default only under `fineweb`."""
    block: list[str] | Location | None = None
    """Domains and URLs to drop: a list, or a file with one on each line."""
    allow: list[str] | Location | None = None
    """The same, to drop all others."""
    quality: Quality | None = None
    perplexity: Location | None = None
    """The folder of an `ngram` model, to drop documents that [surprise](filters.md#perplexity) it too much."""
    function: Function | None = None
    """`file.py:name` of a function that takes a document as a dict, and returns True to keep it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.preset == "fineweb" and (others := sorted(set(self.languages) - {"en"})):
            raise ValueError(
                f"the fineweb preset is made for English, and would drop most text in '{others[0]}'. "
                "Use `preset: standard`, and add the `rules` that you want"
            )
        return self

    def check_thresholds(self) -> None:
        """Only once a source's keys have joined the recipe's is it known which rules are on."""
        in_force = [rule.reason for name in self.rule_sets for rule in RULE_SETS[name]]
        for name in self.thresholds:
            if name not in RULES:
                raise ValueError(f"`thresholds` names no rule '{name}'. {suggest(name, RULES)}")
            if name not in in_force:
                raise ValueError(f"`thresholds` names the rule '{name}', which these settings don't turn on")

    @property
    def wanted_languages(self) -> list[str]:
        return sorted(set(self.languages)) or (["en"] if self.preset == "fineweb" else [])

    @property
    def rule_sets(self) -> list[str]:
        on = {
            "urls": self.block or self.allow,
            "junk": self.preset != "none",
            "language": self.wanted_languages,
            "quality": self.quality,
            "perplexity": self.perplexity,
            "function": self.function,
        }
        return [name for name in RULE_SETS if on.get(name, name in self.rules or self.preset == "fineweb")]

    @property
    def thresholds_in_force(self) -> dict[str, float]:
        given = {rule.reason: rule.threshold for name in self.rule_sets for rule in RULE_SETS[name]} | self.thresholds
        return {name: float(threshold) for name, threshold in given.items() if threshold is not None}

    @property
    def cleaning(self) -> C4 | None:
        """How lines are removed, if they are."""
        punctuation = self.preset != "fineweb" if self.c4.terminal_punctuation is None else self.c4.terminal_punctuation
        return self.c4.model_copy(update={"terminal_punctuation": punctuation}) if "c4" in self.rule_sets else None

    @property
    def redacts(self) -> bool:
        return self.pii == "redact" if self.pii else self.preset == "fineweb"


class Source(Settings):
    path: Location
    """A file, folder, glob or URL. A source that needs nothing else can be just this string."""
    text_field: str = "text"
    """The field, or dotted path, that holds a record's text."""
    id_field: str = "id"
    """The field that names a record. Without it, a record is named by its file and position."""
    url_field: str = "url"
    """The field that `block` and `allow` look at."""
    extractor: Literal["resiliparse", "trafilatura"] = "resiliparse"
    """What finds the main text of HTML. `trafilatura` is slower and better."""
    weight: float = Field(1.0, gt=0)
    """A source's share of the training tokens is its size times its weight."""
    filter: Filter | None = None
    """Keys of `filter` that differ for this source."""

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
    keep: str | None = None
    """Of duplicates, keep the one with the highest value in this field, or after a `-` the lowest, not the earliest."""
    lines: bool = False
    """Remove a line that an earlier document has too."""
    paragraphs: bool = False
    """Remove a paragraph that an earlier document has too."""
    min_repeat: int = Field(20, gt=0)
    """Characters; a shorter line or paragraph is never removed."""
    decontaminate: Annotated[list[Location], Listed] = []
    """Task files. A document that shares `ngram` words in a row with one of them is dropped."""
    ngram: int = Field(13, ge=3, le=100)
    """For `decontaminate`. A shorter example counts as a whole if it has at least 8 words."""


class Exclude(Settings):
    ids: list[Annotated[str, Field(coerce_numbers_to_str=True)]] | Location = []
    """Documents' ids: a list, or a file with one on each line."""
    urls: list[str] | Location = []
    """The same, of URLs. Each covers what is below it."""
    domains: list[str] | Location = []
    """The same, of domains. Each covers its subdomains."""

    @model_validator(mode="before")
    @classmethod
    def _from_list(cls, given: Any) -> Any:
        """In a plain list, an entry is an id, and also an address if it looks like one."""
        if not isinstance(given, list):
            return given
        return {"ids": given, "urls": [entry for entry in given if isinstance(entry, str) and _is_address(entry)]}


def _is_address(entry: str) -> bool:
    return bool(re.fullmatch(r"https?://\S+|([\w-]+\.)+[^\W\d]{2,}(/\S*)?", entry))

"""The pretraining objectives, and their settings. To add one, write its examples and its loss, and list it here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from pfm_core.models.architecture import Architecture
from pfm_core.models.families import FAMILIES
from pfm_core.models.settings import one_of
from pfm_core.settings import Listed, Settings

if TYPE_CHECKING:
    from pfm_tokenizers import Tokenizer


@dataclass(frozen=True)
class Method:
    output: str  # of the model that it trains
    examples: str = "plain:next_tokens"  # a function in `objectives.examples`
    loss: str = "pretraining:Pretraining"  # a class in `objectives`, unless the model is one of `pfm_core.counting`
    options: Mapping[str, Any] = field(default_factory=dict)  # those that it takes, with their usual values
    added: int = 0  # special tokens, for which a sequence must leave room
    needs: str | None = None  # an attribute of the tokenizer
    reads_once: bool = False  # whether it counts all documents, whatever the budget and the weights

    @property
    def pairs(self) -> bool:
        """Whether an example is two texts."""
        return self.added == 3


_MASKING = {"rate": 0.15, "whole_word": False, "spans": "none"}
_MLM = Method("masked", "masking:masked", options=_MASKING, added=2, needs="mask_id")
_WORD2VEC = Method("states", options={"window": 5, "negatives": 5, "subsample": 1e-4, "phrases": True})

METHODS = {
    "causal": Method("next"),
    "mlm": _MLM,
    "nsp": replace(_MLM, examples="masking:next_sentences", loss="masked:WithSentences", added=3),
    "sop": replace(_MLM, examples="masking:ordered_sentences", loss="masked:WithSentences", added=3),
    "span-boundary": replace(_MLM, loss="masked:SpanBoundary", options={**_MASKING, **FAMILIES["spanbert"].options}),
    "rtd": replace(_MLM, output="replaced", examples="masking:to_replace", loss="replaced:ReplacedTokens"),
    "permutation": Method("permuted", "masking:permuted", options={"rate": 1 / 6}, added=3),
    "span-corruption": Method(
        "sequence", "denoising:span_corruption", options={"rate": 0.15, "mean_span": 3.0}, added=1, needs="sentinels"
    ),
    "denoise": Method(
        "sequence",
        "denoising:denoise",
        options={"rate": 0.3, "mean_span": 3.0, "noise": ["infilling", "permutation"]},
        added=2,
        needs="mask_id",
    ),
    "two-way": Method("neighbours", "plain:neighbours", "two_way:TwoWay", added=2),
    "skip-gram": _WORD2VEC,
    "cbow": _WORD2VEC,
    "co-occurrence": Method("states", options={"window": 10, "x_max": 100, "iterations": 15}, reads_once=True),
    "kneser-ney": Method("next", options={"prune": 1}, reads_once=True),
}

Noise = Literal["infilling", "deletion", "permutation", "rotation"]


def _kind(given: Any) -> Any:
    """`mlm+nsp` and `[mlm, nsp]` say the same as `nsp`."""
    names = re.split(r" *[+,] *", given.lower()) if isinstance(given, str) else given
    if not isinstance(names, list):
        return given
    return "+".join([str(name) for name in names if name != "mlm"] or names)


class Objective(Settings):
    kind: Annotated[str, one_of(METHODS), BeforeValidator(_kind)] | None = None
    """One of the family's [objectives](families.md#objectives). Without other keys, write just `objective: KIND`."""
    rate: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the tokens that is masked, left out or predicted."""
    whole_word: bool | None = None
    """Whether all of a word's tokens are masked together."""
    spans: Literal["none", "n-gram", "geometric"] | None = None
    """Masks runs of tokens or words: up to 3 as in ALBERT, or up to 10 as in SpanBERT."""
    mean_span: Annotated[float, Field(ge=1, le=100)] | None = None
    """In tokens, for `span-corruption` and `denoise`."""
    noise: Annotated[list[Noise], Listed, Field(min_length=1)] | None = None
    """For `denoise`: any of `infilling`, `deletion`, `permutation` and `rotation`."""
    window: Annotated[int, Field(gt=0, le=100)] | None = None
    """For word vectors: how many words on each side are a word's context."""
    negatives: Annotated[int, Field(gt=0, le=100)] | None = None
    """word2vec's noise words for each real one."""
    subsample: Annotated[float, Field(ge=0, lt=1)] | None = None
    """word2vec skips ever more of a word that has more than this share of the text. With 0, it skips none."""
    phrases: bool | None = None
    """Whether word2vec joins pairs such as `new_york`."""
    x_max: PositiveInt | None = None
    """The count from which a pair has GloVe's full weight: by default 100, and 10 below a billion tokens."""
    iterations: PositiveInt | None = None
    """GloVe's passes over the counts."""
    prune: Annotated[int, Field(ge=0)] | None = None
    """An n-gram of three or more words is left out unless it is seen more often than this."""

    @model_validator(mode="before")
    @classmethod
    def _from_kind(cls, given: Any) -> Any:
        return {"kind": given} if isinstance(given, str | list) else given

    @property
    def method(self) -> Method:
        return METHODS[self.kind or "causal"]

    def settled(self, architecture: Architecture) -> "Objective":
        """With the family's defaults. Raises ValueError if it doesn't suit the family."""
        family = FAMILIES[architecture.family]
        fitting = [kind for kind in family.objectives if METHODS[kind].output == architecture.output]
        if (kind := self.kind or [*fitting, *family.objectives][0]) not in family.objectives:
            raise ValueError(f"{family.name} cannot be trained by {kind}. Choose from: {', '.join(family.objectives)}")
        given, usual = self.model_dump(exclude={"kind"}, exclude_none=True), METHODS[kind].options
        for option in given.keys() - usual.keys():
            raise ValueError(f"{kind} has no {option}. Its settings: {', '.join(usual) or 'none'}")
        own = {**family.options, **(usual if kind == "span-boundary" else {})}
        return Objective.model_validate({"kind": kind, **usual, **own, **given})

    def adapt(self, architecture: Architecture) -> Architecture:
        """With the heads that this objective trains."""
        return architecture.for_output(self.method.output, sentence_head=self.kind in ("nsp", "sop"))

    def check(self, architecture: Architecture, tokenizer: "Tokenizer") -> None:
        """Raises ValueError if a tokenizer that was made for something else cannot serve."""
        method, family = self.method, FAMILIES[architecture.family]
        if method.needs and getattr(tokenizer, method.needs) in (None, []):
            raise ValueError(f"it has no {method.needs.removesuffix('_id')} token, which {self.kind} needs")
        if method.added and not 0 < len(tokenizer.frames[method.pairs]) <= method.added:
            raise ValueError(f"the special tokens that it puts around a text are not those of {family.name}")
        if family.fixed.get("pad_token_id", tokenizer.pad_id) != tokenizer.pad_id:
            raise ValueError(f"{family.name} needs its padding token at the id {family.fixed['pad_token_id']}")
        if architecture.reads_words and (tokenizer.config.get("pfm_kind"), tokenizer.tokens[1]) != ("word", "<s>"):
            raise ValueError(f"{family.name} needs the `word` tokenizer of a family that reads words")

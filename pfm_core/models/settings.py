"""The shape of a new model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pfm_core.errors import suggest
from pfm_core.models.architecture import Architecture
from pfm_core.models.families import FAMILIES
from pfm_core.settings import Count, Settings

# layers, width, context
SIZES = {
    "1m": (4, 128, 256),
    "5m": (6, 256, 512),
    "20m": (6, 512, 1024),
    "50m": (8, 640, 1024),
    "125m": (12, 768, 1024),
    "350m": (24, 1024, 2048),
    "1b": (20, 2048, 2048),
    "3b": (26, 3072, 2048),
    "7b": (32, 4096, 4096),
}
_VOCABULARY_MULTIPLE = 64  # for the matrix units; no text has the added ids


def nominal_parameters(size: str) -> int:
    return int(size[:-1]) * (10**6 if size.endswith("m") else 10**9)


def one_of(options: Mapping[str, Any]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in options:
            raise ValueError(f"there is no '{name}'. {suggest(name, options)}")
        return name

    return AfterValidator(check)


class Shape(Settings):
    family: Annotated[str, BeforeValidator(lambda name: str(name).lower()), one_of(FAMILIES)] = "qwen3"
    """One of the [families](families.md). The objective, the tokenizer and the rates follow from it."""
    version: Annotated[str, BeforeValidator(lambda name: str(name).lstrip("v"))] | None = None
    """Of `t5`: `1.1`, the default, or `1.0`."""
    size: Annotated[str, BeforeValidator(lambda size: str(size).lower()), one_of(SIZES)] | None = None
    """`1m`, `5m`, `20m`, `50m`, `125m`, `350m`, `1b`, `3b` or `7b`: the defaults of the keys below. Without
    it, the largest size for which the corpus has 20 tokens per parameter."""
    layers: Count | None = None
    """Blocks; an encoder-decoder has as many on each side."""
    width: Count | None = None
    """The width of the residual stream."""
    heads: Count | None = None
    """Attention heads; by default, each is 64 wide."""
    kv_heads: Count | None = None
    """Fewer than `heads` for grouped-query attention."""
    context: Count | None = None
    """Tokens in a training sequence."""
    tied: bool | None = None
    """Whether the embedding is also the head, which is smaller but learns more slowly; by default as in the paper."""
    embedding_width: Count | None = None
    """Of `albert`'s factorised embedding; by default half the width, and at most 128."""
    window: Count | None = None
    """How far local attention reaches in `modernbert` (64) and `mistral`. In `transformer-xl`, the length of a segment
    and of its memory: by default a quarter of the context."""
    order: Annotated[int, Field(ge=2, le=10)] | None = None
    """The n of `ngram` and `nnlm`; by default 5."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        family = FAMILIES[self.family]
        if not family.new:
            raise ValueError(f"pfm makes no new {self.family} models. Start `from` one, or choose qwen3")
        for key in ("embedding_width", "window", "order"):
            if getattr(self, key) and key not in family.traits:
                raise ValueError(f"{self.family} has no {key}; leave it out")
        if self.version and self.version not in family.versions:
            hint = f"Choose from: {', '.join(family.versions)}" if family.versions else "Leave it out"
            raise ValueError(f"{self.family} has no version {self.version}. {hint}")
        usual = family.traits.get("tied", False)
        if self.tied not in (None, usual) and "tied" not in family.config.values() and self.family != "nnlm":
            raise ValueError(f"{self.family} always has tied: {str(usual).lower()}; leave it out")
        if self.size or self.width:
            self.architecture(self.size or "1m", vocab_size=1)
        return self

    def sketch(self) -> Architecture:
        """For what doesn't depend on the size."""
        return Shape(family=self.family).architecture("1m", vocab_size=1)

    def architecture(self, size: str, vocab_size: int) -> Architecture:
        """This shape, completed from `size`. Raises ValueError if its numbers don't fit together."""
        family, own = FAMILIES[self.family], self.model_dump(exclude={"family", "version", "size"}, exclude_none=True)
        shape: dict[str, Any] = dict(zip(("layers", "width", "context"), SIZES[size], strict=True))
        shape |= {**family.traits, **family.versions.get(self.version or next(iter(family.versions), ""), {}), **own}
        width = shape["width"]
        heads = self.heads or next(heads for heads in range(max(width // 64, 1), 0, -1) if width % heads == 0)
        architecture = family.architecture(**shape | {"vocab_size": vocab_size, "heads": heads})
        if not architecture.is_neural:  # of the shape, only a vector's width or the order applies
            width, order = 1 if architecture.order else width, architecture.order
            return family.architecture(
                vocab_size=vocab_size, width=width, order=order, layers=1, heads=1, context=1 << 16
            )
        architecture = replace(architecture, vocab_size=vocab_size + -vocab_size % _VOCABULARY_MULTIPLE)
        if not architecture.attends:
            return replace(architecture, heads=1, kv_heads=1, head_width=width)
        if width % heads:
            raise ValueError(f"width ({width}) must be a multiple of heads ({heads})")
        if architecture.positions in ("rotary", "none") and architecture.head_width % 2:
            raise ValueError(f"width / heads ({width} / {heads}) must be even, for the positions' sines and cosines")
        if heads % architecture.kv_heads:
            raise ValueError(f"heads ({heads}) must be a multiple of kv_heads ({architecture.kv_heads})")
        if architecture.kv_heads != heads and "kv_heads" not in family.config.values():
            raise ValueError(f"{self.family} has no grouped-query attention; leave out kv_heads")
        return architecture

"""The shape of a new model."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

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


def _one_of(options: dict[str, Any]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in options:
            raise ValueError(f"there is no '{name}'. {suggest(name, options)}")
        return name

    return AfterValidator(check)


class Shape(Settings):
    family: Annotated[str, _one_of(FAMILIES)] = "qwen3"
    """`qwen3`, `llama` or `gpt2`."""
    size: Annotated[str, BeforeValidator(lambda size: str(size).lower()), _one_of(SIZES)] | None = None
    """`1m`, `5m`, `20m`, `50m`, `125m`, `350m`, `1b`, `3b` or `7b`: the defaults of the keys below. Without
    it, the largest size for which the corpus has 20 tokens per parameter."""
    layers: Count | None = None
    """Transformer blocks."""
    width: Count | None = None
    """The width of the residual stream."""
    heads: Count | None = None
    """Attention heads; by default, each is 64 wide."""
    kv_heads: Count | None = None
    """Fewer than `heads` for grouped-query attention."""
    context: Count | None = None
    """Tokens in a training sequence."""
    tied: bool | None = None
    """Whether the embedding is also the head, which is smaller but learns more slowly. By default, only in `gpt2`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.size or self.width:
            self.architecture(self.size or "1m", vocab_size=1)
        return self

    def architecture(self, size: str, vocab_size: int) -> Architecture:
        """This shape, completed from `size`. Raises ValueError if its numbers don't fit together."""
        layers, width, context = SIZES[size]
        width = self.width or width
        heads = self.heads or next(heads for heads in range(max(width // 64, 1), 0, -1) if width % heads == 0)
        family = FAMILIES[self.family]
        architecture = family.architecture(
            vocab_size=vocab_size + -vocab_size % _VOCABULARY_MULTIPLE,
            tied=self.tied,
            layers=self.layers or layers,
            width=width,
            heads=heads,
            kv_heads=self.kv_heads,
            context=self.context or context,
        )
        if width % heads:
            raise ValueError(f"width ({width}) must be a multiple of heads ({heads})")
        if architecture.positions == "rotary" and architecture.head_width % 2:
            raise ValueError(f"width / heads ({width} / {heads}) must be even, for rotary positions")
        if heads % architecture.kv_heads:
            raise ValueError(f"heads ({heads}) must be a multiple of kv_heads ({architecture.kv_heads})")
        if architecture.kv_heads != heads and "kv_heads" not in family.config.values():
            raise ValueError(f"{self.family} has no grouped-query attention; leave out kv_heads")
        return architecture

"""How long and how fast to train, and the defaults for what a recipe leaves open."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.models.settings import SIZES, nominal_parameters
from pfm_core.training.settings import Finetune, Pretrain

TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022
MAX_EPOCHS = 4  # repeated data is nearly as good as new up to here (Muennighoff et al., 2023)


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch_size: int  # examples, or sequences, in a step
    learning_rate: float
    weight_decay: float
    warmup: float = 0.05  # shares of the steps
    decay: float = 0.4
    clip: float = 1.0

    def rate_at(self, step: int) -> float:
        """Warmup, stable, then linear decay. Steps count from 1."""
        rising, falling = (step / (self.warmup * self.steps), (self.steps - step + 1) / (self.decay * self.steps))
        return self.learning_rate * min(rising, 1, falling)


def _rate_from_scratch(width: int) -> float:
    return float(f"{3e-3 * (128 / width) ** 0.75:.2g}")


def new_architecture(settings: Pretrain, corpus_tokens: int, vocab_size: int) -> Architecture:
    affordable = [size for size in SIZES if TOKENS_PER_PARAMETER * nominal_parameters(size) <= corpus_tokens]
    try:
        return settings.model.architecture(settings.model.size or ["1m", *affordable][-1], vocab_size)
    except ValueError as error:
        raise Mistake(f"pretrain.model: {error}.") from None


def training_context(settings: Pretrain, architecture: Architecture) -> int:
    """A model that we start from may be trained on shorter sequences than it can read."""
    context = settings.model.context or min(architecture.context, 2048 if settings.origin else math.inf)
    if context > architecture.context:
        raise Mistake(f"pretrain.model.context: {settings.origin} reads at most {architecture.context} tokens.")
    return int(context)


def epochs_per_source(tokens: int, sizes: Mapping[str, int], weights: Mapping[str, float]) -> dict[str, float]:
    weighted = sum(size * weights[source] for source, size in sizes.items())
    return {source: tokens * weights[source] / weighted for source, size in sizes.items() if size}


def pretraining_schedule(
    settings: Pretrain, architecture: Architecture, sizes: Mapping[str, int], weights: Mapping[str, float]
) -> Schedule:
    """`sizes` holds each source's tokens. A model that has been trained before gets one pass, gently."""
    passes = 1 if settings.origin else MAX_EPOCHS
    available = passes / max(epochs_per_source(1, sizes, weights).values())
    tokens = settings.tokens or min(TOKENS_PER_PARAMETER * architecture.matrix_parameters, available)
    batch_tokens = settings.batch_tokens or 2 ** round(math.log2(3 * math.sqrt(tokens)))
    context = training_context(settings, architecture)
    batch_size = max(1, batch_tokens // context)
    steps = tokens / (batch_size * context)
    return Schedule(
        steps=math.ceil(steps) if settings.tokens else max(1, int(steps)),
        batch_size=batch_size,
        learning_rate=settings.learning_rate or _rate_from_scratch(architecture.width) / (10 if settings.origin else 1),
        weight_decay=settings.weight_decay,
    )


def finetuning_rate(settings: Finetune, architecture: Architecture) -> float:
    return settings.learning_rate or float(f"{1e-3 * min(1, 128 / architecture.width) ** 1.5:.2g}")


def finetuning_schedule(settings: Finetune, architecture: Architecture, examples: int) -> Schedule:
    batch_size = min(settings.batch_size, examples)
    return Schedule(
        steps=math.ceil(settings.epochs * examples / batch_size),
        batch_size=batch_size,
        learning_rate=finetuning_rate(settings, architecture),
        weight_decay=settings.weight_decay,
        decay=0.95,
    )

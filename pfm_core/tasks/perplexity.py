"""How well a language model predicts texts."""

import math
from typing import TYPE_CHECKING, Any

from pfm_core.errors import Mistake
from pfm_core.tasks.task import Examples, Task

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model


def bits_per_byte(nats: float, size: int) -> float:
    """Unlike perplexity, this compares across tokenizers."""
    return nats / math.log(2) / size


def _perplexity(examples: Examples, nats: float, tokens: int) -> float:
    if not tokens:
        raise Mistake(f"{examples.file} holds no text to score.")
    return math.exp(nats / tokens)


def _score(model: "Model", examples: Examples, progress: "Progress") -> dict[str, Any]:
    from pfm_core.inference.scoring import spelling, surprise

    texts = examples.columns["text"]
    nats, tokens = surprise(model, texts, progress)
    metrics = {
        "perplexity": _perplexity(examples, nats.sum(), tokens),
        "bits_per_byte": bits_per_byte(float((nats + spelling(model, texts)).sum()), len("".join(texts).encode())),
    }
    return {"metrics": metrics, "tokens": tokens}


def _score_masked(model: "Model", examples: Examples, progress: "Progress") -> dict[str, Any]:
    from pfm_core.inference.masks import pseudo_surprise

    nats, tokens = pseudo_surprise(model, examples.columns["text"], progress)
    return {"metrics": {"pseudo_perplexity": _perplexity(examples, nats.sum(), tokens)}, "tokens": tokens}


PERPLEXITY = Task(
    name="perplexity",
    roles=("text",),
    metrics=("perplexity", "bits_per_byte"),
    outputs=["next"],
    advice="Only a causal language model has a perplexity. A masked one has a `pseudo-perplexity`.",
    score=_score,
)
PSEUDO_PERPLEXITY = Task(
    name="pseudo-perplexity",
    roles=("text",),
    metrics=("pseudo_perplexity",),
    outputs=["masked", "permuted"],
    advice="Only a masked or permutation language model has a pseudo-perplexity. A causal one has a `perplexity`.",
    score=_score_masked,
)

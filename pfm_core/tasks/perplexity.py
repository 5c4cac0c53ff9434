"""How well a language model predicts texts."""

import math
from typing import TYPE_CHECKING, Any

from pfm_core.errors import Mistake
from pfm_core.tasks.task import Examples, Task

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.transformer import Transformer


def bits_per_byte(nats: float, size: int) -> float:
    """Unlike perplexity, this compares across tokenizers."""
    return nats / math.log(2) / size


def _score(model: "Transformer", examples: Examples, progress: "Progress") -> dict[str, Any]:
    from pfm_core.inference.scoring import surprise

    if model.architecture.labels:
        raise Mistake("This model is a classifier, which has no perplexity. Use the pretrained model.")
    texts = examples.columns["text"]
    each, tokens = surprise(model, texts, progress)
    nats = float(each.sum())
    if not tokens:
        raise Mistake(f"{examples.file} holds no text to score.")
    metrics = {
        "perplexity": math.exp(nats / tokens),
        "bits_per_byte": bits_per_byte(nats, len("".join(texts).encode())),
    }
    return {"metrics": metrics, "tokens": tokens}


PERPLEXITY = Task("perplexity", ("text",), ("perplexity", "bits_per_byte"), _score)

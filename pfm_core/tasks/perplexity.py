"""How well a language model predicts texts."""

import itertools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import Array, Reading
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric, exponential, ratio
from pfm_core.tasks.task import Lesson, Prediction, Task, column

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model

_STRETCH = 2000  # characters. A longer text is resampled in parts, so that one long file has an interval too.


class _OfTexts(Task):
    def settled(self, examples: Examples) -> Examples:
        if not any(map(str.strip, examples["text"])):
            raise Mistake(f"{examples.file} holds no text to score.")
        return examples

    def notes(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Any]:
        return {"tokens": sum(column(predictions, "tokens"))}


class Perplexity(_OfTexts):
    outputs = ("next",)
    advice = "Only a causal language model has a perplexity. A masked one has a `pseudo-perplexity`."

    def _stride(self, model: "Model") -> int:
        return self.settings.stride or max(1, model.architecture.window_of_text // 2)

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        from pfm_core.inference.scoring import windows

        return [Lesson(windows(model, ids, self._stride(model))) for ids in model.encode(examples["text"])]

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        from pfm_core.inference.scoring import token_nats

        found = zip(examples["text"], token_nats(model, examples["text"], progress, self._stride(model)), strict=True)
        return [
            {"nats": float(nats.sum()), "tokens": len(nats), "truncated": False, "_parts": _parts(model, text, nats)}
            for text, nats in found
        ]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        parts = column(predictions, "_parts")
        owners = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        nats, tokens, spelt, words, size = np.concatenate(parts).T
        return {
            "perplexity": ratio(nats, tokens, exponential, owners=owners),
            "word_perplexity": ratio(spelt, words, exponential, owners=owners),
            "byte_perplexity": ratio(spelt, size, exponential, owners=owners),
            "bits_per_byte": ratio(spelt / math.log(2), size, owners=owners),
        }


def _parts(model: "Model", text: str, nats: Array) -> list[tuple[float, ...]]:
    """For each stretch: nats, tokens, nats with those for spelling unknown words, words, and bytes."""
    spaces = {text.rfind(" ", at - _STRETCH, at) for at in range(_STRETCH, len(text), _STRETCH)}
    cuts = [0, *sorted(spaces - {-1, 0}), len(text)]
    starts = [start for start, _ in model.tokenizer.offsets([text])[0]] if cuts[2:] else []
    parts = [text[start:stop] for start, stop in itertools.pairwise(cuts)]
    found = zip(np.split(nats, np.searchsorted(starts, cuts[1:-1])), parts, strict=True)
    return [
        (some.sum(), len(some), some.sum() + model.tokenizer.spelling_nats(part), len(part.split()), len(part.encode()))
        for some, part in found
    ]


class PseudoPerplexity(_OfTexts):
    outputs = ("masked", "permuted")
    advice = "Only a masked or permutation language model has a pseudo-perplexity. A causal one has a `perplexity`."

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        return [Lesson([Reading(ids)]) for ids in model.encode(examples["text"])]

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        from pfm_core.inference.masks import pseudo_surprise

        found = zip(
            pseudo_surprise(model, examples["text"], progress)[0].tolist(), model.encode(examples["text"]), strict=True
        )
        return [{"nats": nats, "tokens": len(ids), "truncated": False} for nats, ids in found]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        return {"pseudo_perplexity": ratio(column(predictions, "nats"), column(predictions, "tokens"), exponential)}

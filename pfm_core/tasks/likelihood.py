"""Ask a language model how likely a text is, or its end. Tokens and shots are as in lm-eval (Gao et al., 2023)."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import Array, Reading
from pfm_core.tasks import inputs, shots
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric, exponential, mean, ratio
from pfm_core.tasks.task import Lesson, Prediction, Task, by_lesson, column, readings_of

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model


def endings(model: "Model", examples: Examples, each: Sequence[Sequence[str]]) -> list[Lesson]:
    """A reading for each of an example's endings, which follows a space."""
    own, prompts, lessons = model.architecture, shots.prompts(examples), []
    # A word's space is part of its token, so the text is encoded whole and then cut, unless a template parts it.
    apart, pairs = bool(own.encoder_layers or own.task == "seq2seq"), zip(prompts, each, strict=True)
    encoded = iter(model.encode([f"{'' if apart else prompt} {ending}" for prompt, some in pairs for ending in some]))
    starts = model.encode(prompts if apart else [prompt.rstrip() for prompt in prompts])
    for ids, some in zip(starts, each, strict=True):
        readings, truncated = [], False
        for whole in (next(encoded) for _ in some):
            targets = whole[0 if apart else len(ids) :] or whole[-1:] or [model.tokenizer.eos_id]
            kept = targets[: inputs.room(model) - 1]
            prompt, cut = inputs.prompted(model, ids, len(kept) - 1)
            readings.append(inputs.continued(model, prompt, kept))
            truncated |= cut or len(kept) < len(targets)
        lessons.append(Lesson(readings, truncated))
    return lessons


def log_chances(
    model: "Model", lessons: Sequence[Lesson], progress: "Progress"
) -> Iterator[tuple[Lesson, list[Array]]]:
    from pfm_core.inference.scoring import likelihoods

    return by_lesson(lessons, likelihoods(model, readings_of(lessons), progress, alike=True))


def refuse_counts(own: Architecture) -> None:
    if own.network == "ngram":
        raise Mistake("An n-gram model has no vectors, and is scored only by `perplexity` and `minimal-pairs`.")


class LastWord(Task):
    """LAMBADA (Paperno et al., 2016): right if greedy decoding gives all tokens of a text's last word."""

    outputs = ("next", "sequence")
    advice = "Only a model that writes text can predict a last word."

    def settled(self, examples: Examples) -> Examples:
        for index in (index for index, text in enumerate(examples["text"]) if " " not in text.strip()):
            raise examples.mistake(index, "the text has no word before its last.")
        parts = [text.rstrip().rpartition(" ") for text in examples["text"]]
        return examples.having(prompt=[each[0] for each in parts], word=[each[2] for each in parts])

    def posed(self, examples: Examples) -> Examples:
        return shots.with_shots(examples, self.settings, lambda solved: solved["word"])

    def refuse(self, own: Architecture) -> None:
        super().refuse(own)
        refuse_counts(own)

    def answers(self, own: Architecture, examples: Examples) -> list[Any]:
        return examples["word"]

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        return endings(model, examples, [[word] for word in examples["word"]])

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        lessons, tokenizer = self.lessons(model, examples), model.tokenizer
        unknown = {tokenizer.unknown_id} - {tokenizer.eos_id}  # to predict that token is not to know the word
        return [
            {
                "prediction": bool((found[:, 0] == found[:, 1]).all())
                and unknown.isdisjoint(lesson.readings[0].targets),
                "log_likelihood": float(found[:, 0].sum()),
                "truncated": lesson.truncated,
            }
            for lesson, [found] in log_chances(model, lessons, progress)
        ]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        nats = -np.array(column(predictions, "log_likelihood"))
        return {"accuracy": mean(column(predictions)), "perplexity": ratio(nats, np.ones_like(nats), exponential)}


class MinimalPairs(Task):
    """BLiMP (Warstadt et al., 2020): right if the good sentence has the higher likelihood, or pseudo-likelihood."""

    outputs = ("next", "masked", "permuted")
    advice = "Only a causal or masked language model can say how likely a sentence is."

    def answers(self, own: Architecture, examples: Examples) -> list[Any]:
        return ["good"] * len(examples)

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        start, context = [model.tokenizer.bos_id], model.architecture.context
        pairs = zip(model.encode(examples["good"]), model.encode(examples["bad"]), strict=True)
        return [
            Lesson(
                [Reading([*start, *ids[:context][:-1]], ids[:context]) for ids in pair], max(map(len, pair)) > context
            )
            for pair in pairs
        ]

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        from pfm_core.inference.masks import pseudo_surprise
        from pfm_core.inference.scoring import surprise

        own, lessons = model.architecture, self.lessons(model, examples)
        if own.output == "next" and own.is_neural:
            logs = [[float(each[:, 0].sum()) for each in pair] for _, pair in log_chances(model, lessons, progress)]
        else:
            score = surprise if own.output == "next" else pseudo_surprise
            logs = (-score(model, examples["good"] + examples["bad"], progress)[0]).reshape(2, -1).T.tolist()
        return [
            {
                "prediction": "good" if pair[0] > pair[1] else "bad",
                "log_likelihoods": pair,
                "truncated": lesson.truncated,
            }
            for lesson, pair in zip(lessons, logs, strict=True)
        ]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        return {"accuracy": mean(np.array(column(predictions)) == "good")}

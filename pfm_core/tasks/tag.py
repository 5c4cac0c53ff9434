"""A tag for each word, read at one of its tokens. A sentence too long for the context is read in parts."""

import bisect
import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import IGNORE, Array, Reading
from pfm_core.tasks import inputs
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.labels import labels_for, numbered
from pfm_core.tasks.metrics import Metric, ratio
from pfm_core.tasks.task import Lesson, Prediction, Trainable, column, head_logits, softmax

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model


def _marks_entities(tags: set[str]) -> bool:
    return tags != {"O"} and all(tag == "O" or tag[:2] in ("B-", "I-", "E-", "S-") for tag in tags)


def _iob2(tags: Sequence[str]) -> list[str]:
    """CoNLL-2003 has B- only between two entities of one type. Models expect it at the start of each."""
    pairs = zip(["O", *tags], tags, strict=False)
    return [f"B{tag[1:]}" if tag[:2] == "I-" and before[1:] != tag[1:] else tag for before, tag in pairs]


def _deciding(own: Architecture, owners: Array) -> Array:
    """Whether a word's tag is read at each token: at its first, but by our decoders only once they have seen it all."""
    reads_last = own.is_decoder and own.task
    return np.asarray((np.diff(owners, append=-1) if reads_last else np.diff(owners, prepend=-1)) != 0)


class Tag(Trainable):
    outputs = ("tags",)
    advice = "It is not a tagger: finetune it with `task: tag` first."

    def settled(self, examples: Examples) -> Examples:
        for index, (words, tags) in enumerate(zip(examples["tokens"], examples["tags"], strict=True)):
            if len(words) != len(tags):
                raise examples.mistake(index, f"{len(words)} tokens, but {len(tags)} tags.")
        if len(examples) > 10 and max(map(len, examples["tokens"])) == 1:
            raise Mistake(
                f"{examples.file}: each example is one word. Give a row a whole sentence, or save the words and tags "
                "with tabs between them and an empty line after each sentence, and set `layout: conll`."
            )
        is_iob = {tag[:2] for tags in examples["tags"] for tag in tags} <= {"O", "B-", "I-"}
        return examples.having(tags=list(map(_iob2, examples["tags"]))) if is_iob else examples

    def adapt(self, own: Architecture, train: Examples) -> Architecture:
        return own.for_output("tags", labels_for(own, "tags", train["tags"]), task="tag")

    def criteria(self, own: Architecture) -> Sequence[str]:
        return self.kind.metrics if _marks_entities(set(own.labels)) else ["accuracy"]

    def answers(self, own: Architecture, examples: Examples) -> list[Any]:
        return [[own.labels[number] for number in each] for each in numbered(own, examples, examples["tags"])]

    def texts(self, examples: Examples) -> list[list[str]]:
        return [[" ".join(words)] for words in examples["tokens"]]

    def _encoded(self, model: "Model", examples: Examples) -> list[tuple[list[int], Array]]:
        """Each sentence's ids, and the word that each belongs to. A word that leaves no token gets the unknown one."""
        texts, tokenizer, found = [text for [text] in self.texts(examples)], model.tokenizer, []
        for words, ids, offsets in zip(examples["tokens"], model.encode(texts), tokenizer.offsets(texts), strict=True):
            ends = list(itertools.accumulate((len(word) + 1 for word in words), initial=-1))[1:]
            owners = [bisect.bisect_left(ends, stop) for _, stop in offsets]
            for word in sorted(set(range(len(words))) - set(owners)):
                ids.insert(at := bisect.bisect(owners, word), tokenizer.unknown_id or tokenizer.bos_id)
                owners.insert(at, word)
            found.append((ids, np.array(owners)))
        return found

    def _lesson(self, model: "Model", ids: list[int]) -> Lesson:
        size, lead, readings = inputs.room(model), inputs.lead(model), list[Reading]()
        for part in (ids[start : start + size] for start in range(0, len(ids), size)):
            reading = inputs.framed(model, part)
            readings.append(replace(reading, targets=[0] * len(part) + [IGNORE] * (len(reading) - lead - len(part))))
        return Lesson(readings)

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        return [self._lesson(model, ids) for ids, _ in self._encoded(model, examples)]

    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        """A word's other tokens are taught too, as the pipeline of `transformers` reads them."""
        own, lessons = model.architecture, []
        numbers = {label: number for number, label in enumerate(own.labels)}
        inside = np.array([numbers.get(re.sub("^B-", "I-", label), numbers[label]) for label in own.labels])
        rows = self._encoded(model, examples), numbered(own, examples, examples["tags"]), examples.get("teacher")
        for (ids, owners), tags, taught in zip(*rows, strict=True):
            answers, deciding = np.array(tags)[owners], _deciding(own, owners)
            answers = answers if own.is_decoder else np.where(deciding, answers, inside[answers])
            advice = np.where(deciding[:, None], np.array(taught["_logits"])[owners], np.nan) if taught else None
            lessons.append(replace(self._lesson(model, ids), answers=answers, advice=advice))
        return lessons

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        encoded, predictions = self._encoded(model, examples), []
        found = head_logits(model, [self._lesson(model, ids) for ids, _ in encoded], progress)
        for (_, owners), (_, parts) in zip(encoded, found, strict=True):
            logits = np.concatenate(parts)[_deciding(model.architecture, owners)]
            tags, least = [model.architecture.labels[n] for n in logits.argmax(1)], softmax(logits).max(1).min()
            predictions.append({"prediction": tags, "confidence": float(least), "truncated": False, "_logits": logits})
        return predictions

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        """An entity counts if its type and both its ends are right."""
        from seqeval.metrics.sequence_labeling import get_entities

        pairs = list(zip(self.answers(own, examples), column(predictions), strict=True))
        matches, words = [sum(map(str.__eq__, *pair)) for pair in pairs], [len(tags) for tags, _ in pairs]
        if not _marks_entities(set(own.labels)):
            return {"accuracy": ratio(matches, words)}
        entities = ([set(get_entities(tags)) for tags in pair] for pair in pairs)
        right, true, found = np.array([(len(one & other), len(one), len(other)) for one, other in entities]).T
        return {
            "f1": ratio(2 * right, true + found),
            "precision": ratio(right, found),
            "recall": ratio(right, true),
            "accuracy": ratio(matches, words),
        }

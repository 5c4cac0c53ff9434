"""What a model's word vectors know. Letter case is ignored, and an example with an unknown word is not scored."""

from typing import TYPE_CHECKING

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import OUTPUTS, Architecture
from pfm_core.shards.packing import Array, Reading
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.likelihood import refuse_counts
from pfm_core.tasks.metrics import Metric, correlations, mean
from pfm_core.tasks.task import Lesson, Prediction, Task, column

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model

_CANDIDATES = 300_000  # the first words of the vocabulary, as in gensim
_SCORES = 1 << 24  # held at a time


def _spelt(word: str) -> str:
    return "_".join(word.lower().split())


class _OfWords(Task):
    outputs = OUTPUTS
    words: tuple[str, ...]  # the roles that hold one

    def refuse(self, own: Architecture) -> None:
        refuse_counts(own)

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        asked = (examples[role] for role in self.words if role != self.kind.answer)
        return [Lesson([Reading(ids)]) for ids in model.encode([*map(" ".join, zip(*asked, strict=True))])]

    def look_up(self, model: "Model", examples: Examples) -> tuple[list[str], Array, Array, Array]:
        """The words, their vectors of length 1, the examples that have only those words, and the rows of theirs."""
        from pfm_core.inference.vectors import word_vectors

        words, vectors = word_vectors(model)
        firsts = {word.lower(): row for row, word in reversed(list(enumerate(words[:_CANDIDATES])))}
        rows = {word: row for row, word in enumerate(firsts)}
        found = np.array([[rows.get(_spelt(word), -1) for word in examples[role]] for role in self.words])
        known, vectors = np.flatnonzero((found >= 0).all(0)), vectors[list(firsts.values())]
        return list(rows), vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30), known, found[:, known]

    def known(self, examples: Examples, predictions: list[Prediction]) -> tuple[Array, dict[str, Metric]]:
        flags = np.array([each is not None for each in column(predictions)])
        if flags.sum() < 2:
            raise Mistake(
                f"{examples.file}: the model knows all the words of {flags.sum()} examples, too few to score."
            )
        return np.flatnonzero(flags), {"coverage": mean(flags)}


def _predictions(examples: Examples, known: Array, found: list[str] | list[float]) -> list[Prediction]:
    by_index = dict(zip(known.tolist(), found, strict=True))
    return [{"prediction": by_index.get(index), "truncated": False} for index in range(len(examples))]


class Analogy(_OfWords):
    """a is to b as c is to the word nearest to b - a + c, apart from those three (Mikolov et al., 2013)."""

    words = ("a", "b", "c", "d")

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        (words, vectors, known, rows), found = self.look_up(model, examples), list[str]()
        for a, b, c, _ in np.array_split(rows, len(known) * len(vectors) // _SCORES + 1, axis=1) if len(known) else ():
            scores = (vectors[b] - vectors[a] + vectors[c]) @ vectors.T
            scores[np.arange(len(a)), [a, b, c]] = -np.inf
            found += [words[row] for row in scores.argmax(1)]
            progress(len(found), len(known))
        return _predictions(examples, known, found)

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        known, coverage = self.known(examples, predictions)
        right = [predictions[index]["prediction"] == _spelt(examples["d"][index]) for index in known]
        return {"accuracy": mean(right, known)} | coverage


class WordSimilarity(_OfWords):
    words = ("word1", "word2")

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        _, vectors, known, (first, second) = self.look_up(model, examples)
        return _predictions(examples, known, (vectors[first] * vectors[second]).sum(1).tolist())

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        known, coverage = self.known(examples, predictions)
        pair = np.array([predictions[index]["prediction"] for index in known]), np.array(examples["score"])[known]
        if not all(map(np.ptp, pair)):
            raise Mistake(
                f"{examples.file}: all pairs that the model knows have one score, so there is no correlation."
            )
        return correlations(*pair, known) | coverage

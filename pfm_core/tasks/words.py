"""What a model's word vectors know. Letter case is ignored, and an example with an unknown word is not scored."""

import csv
import math
from typing import TYPE_CHECKING, Any

from pfm_core.errors import Mistake
from pfm_core.models.architecture import OUTPUTS
from pfm_core.tasks.task import Examples, Task

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model
    from pfm_core.shards.packing import Array

_CANDIDATES = 300_000  # the first words of the vocabulary, as in gensim
_SCORES = 1 << 24  # held at a time


def _fields(line: str, count: int, what: str) -> list[str] | None:
    """A line that begins with # is a comment, and one that begins with : names a section."""
    separator = next((mark for mark in "\t;," if mark in line), " ")
    fields = [field.strip() for field in next(csv.reader([line], delimiter=separator), []) if field.strip()]
    if not fields or fields[0].startswith(("#", ":")):
        return None
    if len(fields) != count:
        raise ValueError(f"a line should have {what}, but this has {len(fields)} fields")
    return fields


def _number(text: str) -> float:
    try:
        if math.isfinite(number := float(text.replace(",", "."))):
            return number
    except ValueError:
        pass
    raise ValueError(f"the score '{text}' is not a number")


def _parse_pair(line: str) -> list[str] | None:
    if fields := _fields(line, 3, "two words and a score"):
        _number(fields[2])
    return fields


def _check_scores(examples: Examples, train: Examples | None = None) -> None:
    for line, score in zip(examples.lines, examples.columns["score"], strict=True):
        try:
            _number(score)
        except ValueError as error:
            raise Mistake(f"{examples.file}:{line}: {error}.") from None


def _look_up(model: "Model", examples: Examples, roles: tuple[str, ...]) -> tuple["Array", "Array", "Array"]:
    """Vectors of length 1, which examples have only known words, and for those the rows of their words."""
    import numpy as np

    from pfm_core.inference.vectors import word_vectors

    words, vectors = word_vectors(model)
    firsts = {word.lower(): row for row, word in reversed(list(enumerate(words[:_CANDIDATES])))}
    rows = {word: row for row, word in enumerate(firsts)}
    found = np.array(
        [[rows.get("_".join(word.lower().split()), -1) for word in examples.columns[role]] for role in roles]
    )
    if (known := np.asarray((found >= 0).all(0))).sum() < 2:
        raise Mistake(f"{examples.file}: the model knows all the words of {known.sum()} examples, too few to score.")
    vectors = vectors[list(firsts.values())]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30), known, found[:, known]


def _score_analogies(model: "Model", examples: Examples, progress: "Progress") -> dict[str, Any]:
    """a is to b as c is to the word nearest to b - a + c, apart from those three (Mikolov et al., 2013)."""
    import numpy as np

    vectors, known, rows = _look_up(model, examples, ANALOGY.roles)
    right = done = 0
    for a, b, c, d in np.array_split(rows, -(-rows.shape[1] * len(vectors) // _SCORES), axis=1):
        scores = (vectors[b] - vectors[a] + vectors[c]) @ vectors.T
        scores[np.arange(len(a)), [a, b, c]] = -np.inf
        right += int((scores.argmax(1) == d).sum())
        progress(done := done + len(a), rows.shape[1])
    return {"metrics": {"accuracy": right / done, "coverage": float(known.mean())}}


def _score_similarity(model: "Model", examples: Examples, progress: "Progress") -> dict[str, Any]:
    import numpy as np
    from scipy import stats

    _check_scores(examples)
    vectors, known, (first, second) = _look_up(model, examples, WORD_SIMILARITY.roles[:2])
    pair = (vectors[first] * vectors[second]).sum(1), np.array(list(map(_number, examples.columns["score"])))[known]
    if not all(map(np.ptp, pair)):
        raise Mistake(f"{examples.file}: all pairs that the model knows have one score, so there is no correlation.")
    metrics = {"spearman": stats.spearmanr(*pair).statistic, "pearson": stats.pearsonr(*pair).statistic}
    return {"metrics": {name: float(value) for name, value in {**metrics, "coverage": known.mean()}.items()}}


ANALOGY = Task(
    name="analogy",
    roles=("a", "b", "c", "d"),
    metrics=("accuracy", "coverage"),
    outputs=OUTPUTS,
    score=_score_analogies,
    parse=lambda line: _fields(line, 4, "four words"),
)
WORD_SIMILARITY = Task(
    name="word-similarity",
    roles=("word1", "word2", "score"),
    metrics=("spearman", "pearson", "coverage"),
    outputs=OUTPUTS,
    score=_score_similarity,
    check=_check_scores,
    parse=_parse_pair,
)

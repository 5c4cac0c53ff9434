"""A pretraining's examples, as its model will see them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.origin import read_tokenizer
from pfm_core.objectives.series import Series
from pfm_core.shards.mixture import Mixture
from pfm_core.shards.packing import IGNORE, Array, Rows
from pfm_flows.stages import Inputs
from pfm_flows.stages.pretrain import Pretrain
from pfm_tokenizers import Tokenizer

_SENTENCES = {"nsp": ("is next", "is not next"), "sop": ("in order", "swapped")}


def examples_of(stage: Pretrain, inputs: Inputs, step: int, count: int) -> dict[str, Any]:
    """The first `count` examples of a step. A model that is counted sees its text as the causal objective does."""
    course, store, tokenizer = stage.course(inputs), stage.workspace.store, read_tokenizer(inputs["tokenizer"].path)
    if not 1 <= step <= course.schedule.steps:
        raise Mistake(f"--step {step}: the pretraining has the steps 1 to {course.schedule.steps:,}.")
    listing = store.url(stage.stored_listing(inputs, course))
    mixture = Mixture(store, listing, course.phases, course.context, course.seed)
    series, size = Series(mixture, tokenizer, course.objective, course.seed), course.schedule.batch_size
    rows = series.rows(range((step - 1) * size, step * size)[:count])
    examples = list(itertools.islice(_examples(rows, tokenizer, str(course.objective.kind)), count))
    return {"objective": course.objective.model_dump(exclude_none=True), "step": step, "examples": examples}


def _documents(rows: Rows) -> list[Array]:
    """The flat indices of each document that is no padding."""
    documents = np.split(np.arange(rows.ids.size), np.flatnonzero(rows.positions() == 0)[1:])
    return [at for at in documents if len(at) > 1 or rows.targets.flat[at[0]] != IGNORE]


def _examples(rows: Rows, tokenizer: Tokenizer, kind: str) -> Iterator[dict[str, Any]]:
    def spelt(ids: Array) -> list[str | None]:
        return [None if token == IGNORE else tokenizer.spellings[token] for token in ids.tolist()]

    sources = _documents(rows.source) if rows.source else []
    for number, at in enumerate(_documents(rows)):
        ids, targets = rows.ids.ravel()[at], rows.targets.ravel()[at]
        read = rows.source.ids.ravel()[sources[number]] if rows.source else ids
        example: dict[str, Any] = {
            "input": tokenizer.decode(read.tolist()),
            "tokens": spelt(read),
            "targets": spelt(targets),
        }
        if rows.source:
            example["output"] = tokenizer.decode(ids.tolist())
        if kind in _SENTENCES and (label := rows.extras["sentence"].flat[at[0]]) != IGNORE:
            example["second_text"] = _SENTENCES[kind][label]
        yield example

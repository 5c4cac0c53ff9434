"""The examples of finetunes and evaluations, as their models will see them."""

import itertools
from collections.abc import Sequence
from typing import Any

from pfm_core.models.architecture import Architecture
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.model import Model
from pfm_core.models.origin import read_tokenizer
from pfm_core.shards.packing import IGNORE, Reading
from pfm_core.tasks.adaptation import adapted, templated, trainable
from pfm_core.tasks.evaluation import check
from pfm_core.tasks.task import task_of
from pfm_flows.stages import Inputs, Stage
from pfm_flows.stages.evaluate import Evaluate
from pfm_flows.stages.finetune import Finetune
from pfm_flows.stages.pretrain import Adopt, Pretrain
from pfm_tokenizers import Tokenizer


def task_examples(pretrain: Stage, done: Inputs, stages: Sequence[str], count: int) -> dict[str, Any]:
    """The first `count` of each stage."""
    occasion, shown = pretrain.occasion, {}

    def described(name: str) -> tuple[Architecture, Tokenizer]:
        if name != "pretrain":
            stage = Finetune(occasion, name)
            own, tokenizer = described(stage.own.origin)
            return adapted(own, stage.train, stage.own), templated(own, tokenizer, stage.train, stage.own)
        if isinstance(pretrain, Pretrain):
            return pretrain.course(done).architecture, read_tokenizer(done["tokenizer"].path)
        return Adopt(occasion).sketch(), read_tokenizer(Adopt(occasion).pinned[0])

    def weightless(name: str) -> Model:
        own, tokenizer = described(name)
        return Model(own, tokenizer) if own.network == "ngram" else Blueprint.new(own, tokenizer, 0).model

    for name in stages:
        kind, _, own_name = name.partition(".")
        if kind == "finetune":
            finetune, model = Finetune(occasion, own_name), weightless(own_name)
            task, examples = task_of(finetune.own), finetune.train
            lessons = trainable(finetune.own).solved(model, first := examples.take(range(len(examples))[:count]))
        else:
            evaluation = Evaluate(occasion, own_name)
            task, examples, model = task_of(evaluation.own), evaluation.examples, weightless(evaluation.models[0])
            check(model.architecture, examples, evaluation.own)
            lessons = task.lessons(model, first := examples.take(range(len(examples))[:count]))
        rows = [
            {"line": line, "sequences": [_spelt(model, each) for each in lesson.readings]}
            | {"answer": answer, "truncated": lesson.truncated}
            for line, lesson, answer in zip(first.lines, lessons, task.answers(model.architecture, first), strict=True)
        ]
        shown[name] = {"task": task.settings.task, "count": len(examples), "examples": rows}
    return shown


def _spelt(model: Model, reading: Reading) -> dict[str, str]:
    """A task's head scores no tokens. A decoder's ids lack the last target. The turns between replies are in `⟧ ⟦`."""
    scored = () if model.architecture.labels else reading.targets
    if reading.source:
        return {"input": model.decode(reading.source), "scored": model.decode(scored)}
    ids = [*reading.ids, *scored[-1:]]
    marks = [False] * (len(ids) - len(scored)) + [target != IGNORE for target in scored]
    ends = itertools.accumulate(len(list(run)) for _, run in itertools.groupby(marks))
    texts = ["", *(model.decode(ids[:end]) for end in ends)]
    given, *rest = (text[len(before) :] for before, text in itertools.pairwise(texts))
    return {"input": given, "scored": "".join(f"⟧{part}⟦" if n % 2 else part for n, part in enumerate(rest))}

"""Score a model on a task's examples."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pfm_core import storage
from pfm_core.models.origin import read_architecture
from pfm_core.pieces import Piece
from pfm_core.tasks.examples import Examples
from pfm_flows.stages import task_files
from pfm_flows.stages.finetune import Finetune, refuse_markers, sketch_of
from pfm_flows.stages.job import Call, Job
from pfm_flows.stages.judge import Judge
from pfm_flows.stages.stage import Inputs, Occasion, Output, Stage, stage_of_model
from pfm_flows.workspace import Artifact

if TYPE_CHECKING:
    from pfm_core.tasks.evaluation import Result
    from pfm_core.tasks.task import Prediction

PREDICTIONS = "predictions.jsonl"


class Evaluate(Stage):
    version = 2

    def __init__(self, occasion: Occasion, name: str) -> None:
        super().__init__(occasion)
        self.own, self.name = self.recipe.evaluate[name], f"evaluate.{name}"
        self.models = [self.recipe.subject_of(name), *filter(None, [self.own.against])]
        self.judge = Judge(self.name, self.own)
        self.needs = (*map(stage_of_model, self.models), *self.judge.needs, *["dedup"] * bool(self.recipe.sources))

    @functools.cached_property
    def examples(self) -> Examples:
        from pfm_core.tasks.evaluation import posed_examples

        return posed_examples(self.own)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        return self.own.deciding(exclude={"data", "shots_from", "of", "workers"})

    def outside_inputs(self) -> dict[str, str]:
        files = {"data": self.own.data, "shots_from": self.own.shots_from}
        return task_files.digests(self.name, self.own, files) | self.judge.digests()

    def has_scored(self, earlier: Artifact, model: Artifact, inputs: Inputs) -> bool:
        """Whether an `earlier` run of this stage gave that model's scores on today's examples."""
        judges = [*self.judge.needs, *self.needs[1:2] * (self.own.task == "win-rate")]
        models = {self.needs[0]: model} | {need: inputs[need] for need in judges}
        ours = {f"the output of {need}": each.digest for need, each in models.items()} | self.outside_inputs()
        same = (earlier.identity["version"], earlier.identity["settings"]) == (self.version, self.settings({}))
        return same and ours.items() <= earlier.identity["inputs"].items()

    def check(self, inputs: Inputs) -> None:
        from pfm_core.tasks.evaluation import check

        for own, examples in [(sketch_of(self.occasion, model), self.examples) for model in self.models]:
            with task_files.blamed(self.name):
                check(own, examples, self.own)
            if own.is_plain_decoder:
                refuse_markers(self.occasion, self.own, examples)
        self.judge.check(functools.partial(sketch_of, self.occasion))

    def result(self, job: Job, model: str) -> "Result":
        from pfm_core.tasks.evaluation import Result
        from pfm_core.tasks.task import task_of

        task, predictions = task_of(self.own), self._predictions(job, model)
        if task.rival:
            predictions = task.versus(predictions, self._predictions(job, job.inputs[self.needs[1]].path))
        return Result(task, read_architecture(model), self.examples, predictions)

    def _predictions(self, job: Job, model: str) -> list["Prediction"]:
        count = min(len(self.examples), self.own.workers or sum(job.cluster.resources().gpus.values()) or 1)
        shares = [self.examples.take(range(first, len(self.examples), count)) for first in range(count)]
        calls = [(model, share, self.judge.for_workers(job)) for share in shares]
        parts = job.score_each("pfm_core.tasks.evaluation:predict", calls)
        return [parts[index % count][index // count] for index in range(len(self.examples))]

    def run(self, job: Job) -> Output:
        from pfm_core.tasks.prediction_files import write_predictions

        ours = self.result(job, job.inputs[self.needs[0]].path)
        seen = dict(self._overlaps(job, ours))
        stats = ours.stats() | {"overlap": {place: ours.overlap(flags) for place, flags in seen.items()}}
        if self.own.against and not ours.task.rival:
            other = self.result(job, job.inputs[self.needs[1]].path)
            stats["against"] = {"model": self.own.against, "metrics": ours.against(other)}
        rows = (row | {"overlaps": [place for place in seen if seen[place][n]]} for n, row in enumerate(ours.rows()))
        write_predictions(f"{job.folder}/{PREDICTIONS}", rows)
        return Output(storage.digest(stats["metrics"]), stats)

    def _overlaps(self, job: Job, result: "Result") -> Iterator[tuple[str, list[bool]]]:
        """Which examples share an n-gram with the corpus, and which have the inputs of a finetuning example."""
        texts = result.task.texts(self.examples)
        if "dedup" in self.needs:
            found = self._in_corpus(job, texts, [piece for piece in job.inputs["dedup"].pieces() if piece.kept])
            yield "corpus", [index in found for index in range(len(texts))]
        if (finetune := self.recipe.finetune.get(self.models[0])) and finetune.task == self.own.task:
            trained = set(map(_plain, result.task.texts(Finetune(self.occasion, self.models[0]).train)))
            yield "train", [_plain(each) in trained for each in texts]

    def _in_corpus(self, job: Job, texts: list[list[str]], pieces: list[Piece]) -> set[int]:
        from pfm_core.corpus.decontamination import index_examples, overlapping

        n = self.recipe.dedup.ngram
        indexing = Call([self.version, storage.digest(texts), n], (job.store, texts, n), 1)
        [index] = job.map(index_examples, [indexing], "tasks")
        calls = [Call([self.version, p.documents, p.verdicts, index], (job.store, p, index), p.rows) for p in pieces]
        return set().union(*job.map(overlapping, calls, "documents searched"))


def _plain(texts: list[str]) -> str:
    return " ".join(" ".join(texts).casefold().split())

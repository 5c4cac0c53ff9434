"""Score a model on a task's examples."""

from typing import Any

from pfm_core import storage
from pfm_core.tasks import TASKS, settings
from pfm_core.tasks.examples import read_examples
from pfm_flows.listing import Listing
from pfm_flows.recipe import Recipe
from pfm_flows.stages.job import Beacon, Job
from pfm_flows.stages.stage import Inputs, Output, Stage, file_digest, stage_of_model


class Evaluate(Stage):
    def __init__(self, recipe: Recipe, listing: Listing, name: str) -> None:
        super().__init__(recipe, listing)
        self.own, self.subject = recipe.evaluate[name], recipe.subject_of(name)
        self.name, self.needs = f"evaluate.{name}", (stage_of_model(self.subject),)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        return self.own.model_dump(exclude={"data", "of"})

    def outside_inputs(self) -> dict[str, str]:
        return file_digest(f"{self.name}.data", self.own.data)

    def check(self, inputs: Inputs) -> None:
        examples = read_examples(self.own.data, self.own)
        if finetune := self.recipe.finetune.get(self.subject):
            TASKS[self.own.task].check(examples, read_examples(finetune.train, finetune))

    def run(self, job: Job) -> Output:
        resources, beacon = job.cluster.resources(), job.beacon()
        cpus = min(resources.cpus.values())
        model = job.inputs[self.needs[0]].path
        options = {"num_cpus": cpus, "num_gpus": int(bool(resources.gpus))}
        scored = job.cluster.submit(_evaluate, model, self.own, cpus, beacon, **options)
        job.watch(scored.future(), beacon, "texts")
        stats = job.cluster.get(scored)
        return Output(storage.digest(stats), stats)


def _evaluate(model: str, own: settings.Evaluate, threads: int, beacon: Beacon) -> dict[str, Any]:
    import torch

    from pfm_core.tasks.evaluation import evaluate

    torch.set_num_threads(threads)
    return evaluate(model, own, beacon)

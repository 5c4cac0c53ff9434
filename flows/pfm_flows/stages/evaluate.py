"""Score a model on a task's examples."""

from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.tasks import TASKS
from pfm_core.tasks.examples import read_examples
from pfm_flows.stages.job import Job
from pfm_flows.stages.pretrain import Adopt
from pfm_flows.stages.stage import Inputs, Occasion, Output, Stage, file_digest, stage_of_model


class Evaluate(Stage):
    def __init__(self, occasion: Occasion, name: str) -> None:
        super().__init__(occasion)
        self.own, self.subject = self.recipe.evaluate[name], self.recipe.subject_of(name)
        self.name, self.needs = f"evaluate.{name}", (stage_of_model(self.subject),)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        return self.own.model_dump(exclude={"data", "of"})

    def outside_inputs(self) -> dict[str, str]:
        return file_digest(f"{self.name}.data", self.own.data)

    def check(self, inputs: Inputs) -> None:
        examples = read_examples(self.own.data, self.own)
        task = TASKS[self.own.task]
        if finetune := self.recipe.finetune.get(self.subject):
            task.check(examples, read_examples(finetune.train, finetune))
            return
        try:
            task.refuse(Adopt(self.occasion).outcome())
        except Mistake as error:
            raise Mistake(f"{self.name}: {error}") from None

    def score(self, job: Job, model: str) -> dict[str, Any]:
        own = self.own.model_copy(update={"data": job.sharing.location(self.own.data)})
        return dict(job.score("pfm_core.tasks.evaluation:evaluate", model, own))

    def run(self, job: Job) -> Output:
        stats = self.score(job, job.inputs[self.needs[0]].path)
        return Output(storage.digest(stats), stats)

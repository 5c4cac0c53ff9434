"""Train a model on a task's examples."""

from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.models.origin import read_architecture
from pfm_core.tasks import TASKS
from pfm_core.tasks.examples import read_examples
from pfm_core.training.defaults import finetuning_schedule
from pfm_flows.stages.job import Job
from pfm_flows.stages.pretrain import Adopt
from pfm_flows.stages.stage import Inputs, Occasion, Output, Stage, file_digest, stage_of_model

_DECIDING = {"task", "columns", "header", "epochs", "batch_size"}
_DERIVED = {"optimizer", "learning_rate", "weight_decay"}


class Finetune(Stage):
    version = 2

    def __init__(self, occasion: Occasion, name: str) -> None:
        super().__init__(occasion)
        self.own = self.recipe.finetune[name]
        self.name, self.needs = f"finetune.{name}", (stage_of_model(self.own.origin),)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        settings = self.own.model_dump(include=_DECIDING | _DERIVED) | {"seed": self.recipe.seed}
        if model := inputs.get(self.needs[0]):
            schedule = finetuning_schedule(self.own, read_architecture(model.path), examples=1)
            settings |= {name: getattr(schedule, name) for name in sorted(_DERIVED)}
        return settings

    def outside_inputs(self) -> dict[str, str]:
        return file_digest(f"{self.name}.train", self.own.train)

    def check(self, inputs: Inputs) -> None:
        if Adopt(self.occasion).sketch().network == "ngram":
            raise Mistake(f"{self.name}: an n-gram model has no weights to finetune.")
        examples = read_examples(self.own.train, self.own)
        TASKS[self.own.task].check(examples, examples)

    def run(self, job: Job) -> Output:
        start = job.inputs[self.needs[0]].path
        examples = len(read_examples(self.own.train, self.own))
        return job.train(
            "pfm_core.training.finetuning:finetune",
            usual_workers=1,
            start=start,
            placement=self.own.model_copy(update={"train": job.sharing.location(self.own.train)}),
            seed=self.recipe.seed,
            schedule=finetuning_schedule(self.own, read_architecture(start), examples),
        )

    def tidy(self, job: Job) -> None:
        storage.remove(f"{job.folder}/checkpoints")

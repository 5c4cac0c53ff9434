"""Train a model on a task's examples."""

import functools
from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.tasks import TASKS
from pfm_core.tasks.examples import Examples, read_examples
from pfm_core.tasks.settings import TaskFile
from pfm_core.training.defaults import finetuning_schedule, samples, updates
from pfm_core.training.settings import Placement
from pfm_flows.stages import task_files
from pfm_flows.stages.job import Job
from pfm_flows.stages.judge import Judge
from pfm_flows.stages.pretrain import Adopt
from pfm_flows.stages.stage import Inputs, Occasion, Output, Stage, stage_of_model
from pfm_tokenizers.specials import SPECIALS

_DERIVED = ("optimizer", "learning_rate", "weight_decay")


class Finetune(Stage):
    version = 4

    def __init__(self, occasion: Occasion, name: str) -> None:
        super().__init__(occasion)
        self.own, self.name = self.recipe.finetune[name], f"finetune.{name}"
        self.foreign_teacher = None if self.own.teacher in self.recipe.finetune else self.own.teacher
        self.teachers = [f"finetune.{self.own.teacher}"] * (self.own.teacher in self.recipe.finetune)
        self.judge = Judge(self.name, self.own)
        self.needs = (stage_of_model(self.own.origin), *self.teachers, *self.judge.needs)

    @property
    def files(self) -> dict[str, str | None]:
        validation = self.own.validation if isinstance(self.own.validation, str) else None
        return {"train": self.own.train, "validation": validation, "unlabeled": self.own.unlabeled}

    @functools.cached_property
    def train(self) -> Examples:
        return read_examples(self.own.train, self.own)

    def _other_examples(self) -> dict[str, Examples]:
        files = ((key, url) for key, url in self.files.items() if url and key != "train")
        return {key: read_examples(url, self.own.without_labels(), key == "validation") for key, url in files}

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        files = (key for key, url in self.files.items() if url)
        apart = {*Placement.model_fields, *files, "origin", "teacher", "max_kl"}
        settings = self.own.deciding(exclude=apart) | {"batch_size": self.own.batch_size, "seed": self.recipe.seed}
        chosen = {"beta": self.own.beta_in_force, "samples": samples(self.own), "updates": updates(self.own)}
        settings |= {name: value for name, value in chosen.items() if name in TASKS[self.own.task].options}
        if model := inputs.get(self.needs[0]):
            schedule = finetuning_schedule(self.own, origin.read_architecture(model.path), examples=1)
            settings |= {name: getattr(schedule, name) for name in _DERIVED}
        return settings | ({"teacher": "".join(self.teachers) or "a model from outside"} if self.own.teacher else {})

    def outside_inputs(self) -> dict[str, str]:
        digests = task_files.digests(self.name, self.own, self.files)
        if self.foreign_teacher:
            with task_files.blamed(f"{self.name}.teacher"):
                digests["the teacher"] = origin.pin(self.foreign_teacher, origin.MODEL)[1]
        return digests | self.judge.digests()

    def outcome(self) -> Architecture:
        """A sketch of the model that the stage leaves."""
        from pfm_core.tasks.adaptation import adapted

        start, train = sketch_of(self.occasion, self.own.origin), self.train
        with task_files.blamed(self.name):
            return adapted(start, train, self.own)

    def check(self, inputs: Inputs) -> None:
        from pfm_core.tasks.adaptation import teachers_outputs, trainable

        student = self.outcome()
        self.judge.check(functools.partial(sketch_of, self.occasion))
        if validation := self._other_examples().get("validation"):
            trainable(self.own).answers(student, validation)
        if student.is_plain_decoder:
            refuse_markers(self.occasion, self.own, self.train, validation)
        if name := self.own.teacher:
            teacher = origin.read_architecture(name) if self.foreign_teacher else sketch_of(self.occasion, name)
            with task_files.blamed(self.name):
                teachers_outputs(teacher, student, self.own)

    def run(self, job: Job) -> Output:
        start, *teachers = (job.inputs[need].path for need in (self.needs[0], *self.teachers))
        if self.foreign_teacher:
            teachers = [job.sharing.location(origin.pin(self.foreign_teacher, origin.MODEL)[0])]
        taken_from = job.inputs[self.needs[0]].stats.get("from", "/")
        return job.train(
            "pfm_core.training.finetuning:finetune",
            usual_workers=1,
            start=start,
            train=self.train,
            **self._other_examples(),
            teacher=next(iter(teachers), None),
            base=taken_from if origin.on_hub(taken_from) else None,
            placement=self.judge.for_workers(job),
            seed=self.recipe.seed,
        )

    def tidy(self, job: Job) -> None:
        for name in ("checkpoints", "first-round", "teacher.json", "reference.json"):
            storage.remove(f"{job.folder}/{name}")


def sketch_of(occasion: Occasion, model: str) -> Architecture:
    """`pretrain`'s or a finetune's, before it is trained."""
    return Adopt(occasion).outcome() if model == "pretrain" else Finetune(occasion, model).outcome()


def refuse_markers(occasion: Occasion, settings: TaskFile, *examples: Examples | None) -> None:
    """As far as the chat template is known before any training."""
    from pfm_core.tasks.dialogue import Conversational
    from pfm_core.tasks.task import task_of
    from pfm_tokenizers import chat

    if not isinstance(task := task_of(settings), Conversational):
        return
    markers = [*chat.MARKERS, SPECIALS["gpt"].roles["eos_token"]]
    if occasion.recipe.pretrain.origin:
        try:
            markers = chat.with_template(origin.read_tokenizer(Adopt(occasion).pinned[0])).chat.markers
        except ValueError as error:
            raise Mistake(f"pretrain.from: {error}.") from None
    for each in filter(None, examples):
        task.refuse_markers(each, markers)

"""Finetuning, as each rank runs it."""

import gc
import itertools
import json
import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.inference.placement import frozen
from pfm_core.inference.scoring import quietly
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.families import FAMILIES
from pfm_core.models.folder import open_model
from pfm_core.models.head import Head
from pfm_core.models.model import Model
from pfm_core.models.peft import write_adapter
from pfm_core.objectives.policy import Grpo, Ppo
from pfm_core.objectives.preference import Preference
from pfm_core.objectives.supervised import Supervised
from pfm_core.objectives.tuning import Tuning
from pfm_core.tasks.adaptation import adapted, templated, trainable
from pfm_core.tasks.examples import Examples, columns_by_name
from pfm_core.tasks.preferences import differences
from pfm_core.tasks.rewarded import Rewarded
from pfm_core.tasks.seq2seq import reserve
from pfm_core.tasks.task import Lesson, Trainable
from pfm_core.training import defaults, held_out, methods, ranks, teaching
from pfm_core.training.loop import Trainer
from pfm_core.training.pulse import Pulse
from pfm_core.training.rollouts import Rollouts, closing_figures
from pfm_core.training.settings import Finetune
from pfm_core.training.sharing import once, shared_out

Outcome = tuple[dict[str, str], dict[str, Any]]  # the digests of the model's files, and the run's figures


def finetune(
    *,
    start: str,
    train: Examples,
    placement: Finetune,
    seed: int,
    folder: str,
    pulse: Pulse,
    validation: Examples | None = None,
    unlabeled: Examples | None = None,
    teacher: str | None = None,
    base: str | None = None,
) -> Outcome:
    """With `unlabeled` examples and no `teacher`, a first round of the same finetuning labels them.

    `base` is the hub's name for the model in `start`, if it has one.
    """
    figures: dict[str, Any] = {"examples": len(train)}
    architecture = adapted(origin.read_architecture(start), train, placement)
    if not validation and (count := defaults.validation_examples(placement, len(train))):
        validation, train = held_out.split(train, trainable(placement).kin(train), count, seed)
    run = _Finetuning(start, architecture, validation, placement, trainable(placement), seed, pulse)

    if unlabeled and not teacher:
        teacher = f"{folder}/first-round"
        if not ranks.from_first(lambda: storage.read_json(f"{teacher}/config.json")):
            run.train(train, teacher, None)
            gc.collect()  # its engine
    if teacher:
        with pulse.slow_work():
            train, more = teaching.taught(teacher, architecture, train, unlabeled, placement, folder, pulse)
        figures |= more
    files, stats = run.train(train, folder, base)
    if dist.get_rank() == 0:
        layout = {"format": origin.FORMAT, "columns": columns_by_name(placement)}
        files = storage.write_folder(folder, {origin.TASK: json.dumps(layout).encode()}) | files
    return files, figures | {"validation_examples": len(validation or ())} | stats


@dataclass(frozen=True)
class _Finetuning:
    start: str
    architecture: Architecture
    validation: Examples | None
    settings: Finetune
    task: Trainable
    seed: int
    pulse: Pulse

    def train(self, examples: Examples, folder: str, base: str | None) -> Outcome:
        settings, own, before = self.settings, self.architecture, origin.read_architecture(self.start)
        new_head = bool(own.labels) and (own.output, own.labels) != (before.output, before.labels)
        with ExitStack() as opened:
            blueprint = opened.enter_context(open_model(self.start, lambda _: own, self.seed))
            model, lm_head = blueprint.model, None
            model.tokenizer = templated(before, model.tokenizer, examples, settings)
            lessons, warnings = self._lessons(model, examples)
            schedule = defaults.finetuning_schedule(settings, own, len(lessons), new_head)
            schedule = defaults.scaled_to(schedule, blueprint)
            if settings.task == "regress":
                blueprint = methods.standardised(blueprint, examples["label"], new_head)
            methods.apply_method(blueprint, settings, self.seed)
            if settings.lm_loss and own.labels:
                language_model = opened.enter_context(open_model(self.start))
                blueprint, lm_head = methods.language_head(blueprint, language_model, settings.method == "full")

            objective, validation = self._objective(model, lessons, lm_head), self.validation
            trainer = Trainer(objective, blueprint.weights, schedule, settings, folder, self.pulse)
            if isinstance(self.task, Rewarded):
                trainer.feed = Rollouts(trainer, self.task, examples, frozen(blueprint, trainer.engine.dtype), settings)
            if isinstance(objective, Preference):
                validation = self._refer(trainer, objective, blueprint, examples)
            if validation:
                usual = math.ceil(min(schedule.steps / 4, len(lessons) / settings.batch_size * trainer.feed.round))
                every = settings.validate_every or usual
                trainer.validate(held_out.validation_on(validation, self.task, trainer, settings, every))
            files, stats = trainer.train()
            if settings.method == "lora" and FAMILIES[before.family].classes.get(own.output):
                _write_adapter(trainer, f"{folder}/{origin.ADAPTER}", base)
        stats |= {"truncated": sum(lesson.truncated for lesson in lessons), "warnings": stats["warnings"] + warnings}
        return files, stats | (closing_figures(folder) if isinstance(self.task, Rewarded) else {})

    def _lessons(self, model: Model, examples: Examples) -> tuple[list[Lesson], list[str]]:
        """With a warning of those that have nothing to learn from."""
        lessons = self.task.solved(model, examples)
        if self.settings.task != "sft" or all(has_targets := [bool(each.readings[0].targets) for each in lessons]):
            return lessons, []
        if not any(has_targets):
            raise Mistake(f"{examples.file}: nothing is supervised, as none of the training examples has a reply.")
        first = f"{examples.file}:{examples.lines[has_targets.index(False)]}"
        warning = f"Left out {has_targets.count(False):,} examples without a reply, such as {first}."
        return list(itertools.compress(lessons, has_targets)), [warning]

    def _objective(self, model: Model, lessons: list[Lesson], lm_head: Head | None) -> Tuning[Any]:
        settings, beta = self.settings, self.settings.beta_in_force
        if isinstance(self.task, Rewarded):
            budget = reserve(self.architecture, self.task.settings)
            kind = Ppo if settings.task == "ppo" else Grpo
            return kind(model, lessons, self.seed, beta, defaults.samples(settings), budget)
        if settings.task == "dpo":
            return Preference(model, lessons, self.seed, beta)
        return Supervised(model, lessons, self.seed, settings.lm_loss, lm_head)

    def _refer(self, trainer: Trainer, objective: Preference, start: Blueprint, train: Examples) -> Examples | None:
        """Have the first model score the pairs that the run will see. Returns the validation's with their scores."""
        seen = objective.indices(range(min(len(train), trainer.schedule.steps * trainer.schedule.batch_size)))

        def margins() -> list[float]:
            model, pairs = frozen(start, trainer.engine.dtype), train.take(seen)
            pairs += self.validation or train.take([])
            scored = shared_out(lambda some: self.task.predict(model, some, quietly), pairs, self.pulse)
            return list(differences(scored).tolist())

        with self.pulse.slow_work():
            found = once(f"{trainer.folder}/reference.json", margins)
        objective.reference[seen] = found[: len(seen)]
        return self.validation and self.validation.having(reference=found[len(seen) :])


def _write_adapter(trainer: Trainer, folder: str, base: str | None) -> None:
    engine, merged = trainer.engine, trainer.objective.exported(trainer.engine.gather).weights
    names = [name.removeprefix("model.") for name in engine.parameters if name.startswith("model.")]
    trained = {name: engine.gather(f"model.{name}") if "blocks." in name else merged(name) for name in names}
    if dist.get_rank() == 0:
        write_adapter(folder, trainer.objective.model, trained, base)

"""Finetuning, as each rank runs it."""

import gc
import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pfm_core import storage
from pfm_core.inference.scoring import quietly
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.models.families import FAMILIES
from pfm_core.models.folder import open_model
from pfm_core.models.model import Model
from pfm_core.models.peft import write_adapter
from pfm_core.objectives.supervised import Supervised
from pfm_core.tasks.adaptation import adapted, templated, trainable
from pfm_core.tasks.examples import Examples, columns_by_name
from pfm_core.tasks.seq2seq import Seq2Seq
from pfm_core.training import defaults, methods, ranks, teaching
from pfm_core.training.loop import Trainer
from pfm_core.training.pulse import Pulse
from pfm_core.training.settings import Finetune
from pfm_core.training.validation import Validation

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
        order = np.random.default_rng(seed).permutation(len(train)).tolist()
        validation, train = train.take(sorted(order[:count])), train.take(sorted(order[count:]))
    run = _Finetuning(start, architecture, validation, placement, seed, pulse)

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
    seed: int
    pulse: Pulse

    def train(self, examples: Examples, folder: str, base: str | None) -> Outcome:
        settings, own, before = self.settings, self.architecture, origin.read_architecture(self.start)
        new_head = bool(own.labels) and (own.output, own.labels) != (before.output, before.labels)
        schedule = defaults.finetuning_schedule(settings, own, len(examples), new_head)
        with ExitStack() as opened:
            blueprint = opened.enter_context(open_model(self.start, lambda _: own, self.seed))
            model, lm_head = blueprint.model, None
            model.tokenizer = templated(before, model.tokenizer, settings)
            schedule = defaults.scaled_to(schedule, blueprint)
            if settings.task == "regress":
                blueprint = methods.standardised(blueprint, examples["label"], new_head)
            methods.apply_method(blueprint, settings, self.seed)
            if settings.lm_loss and own.labels:
                language_model = opened.enter_context(open_model(self.start))
                blueprint, lm_head = methods.language_head(blueprint, language_model, settings.method == "full")

            lessons = trainable(settings).solved(model, examples)
            objective = Supervised(model, lessons, self.seed, settings.lm_loss, lm_head)
            trainer = Trainer(objective, blueprint.weights, schedule, settings, folder, self.pulse)
            if self.validation:
                usual = math.ceil(min(schedule.steps / 4, len(examples) / schedule.batch_size))
                every = settings.validate_every or usual
                trainer.validate(self._validation(model, self.validation, every, trainer.arrangement.zero == 3))
            files, stats = trainer.train()
            if settings.method == "lora" and FAMILIES[before.family].classes.get(own.output):
                _write_adapter(trainer, f"{folder}/{origin.ADAPTER}", base)
        return files, stats | {"truncated": sum(lesson.truncated for lesson in lessons)}

    def _validation(self, model: Model, examples: Examples, every: int, in_step: bool) -> Validation:
        """Under ZeRO 3 the model runs only `in_step`: if all ranks run it alike. Text is judged by its loss."""
        task = trainable(self.settings)

        def of_each(function: Callable[[Examples], Sequence[Any]]) -> list[Any]:
            with torch.compiler.set_stance("force_eager"):
                return list(function(examples)) if in_step else teaching.shared_out(function, examples, self.pulse)

        def score() -> float:
            if isinstance(task, Seq2Seq):
                return float(np.concatenate(of_each(lambda some: task.nats(model, some))).mean())
            predictions = of_each(lambda some: task.predict(model, some, quietly))
            return task.measure(model.architecture, examples, predictions)[metric].value

        metric = self.settings.metric or task.criteria(model.architecture)[0]
        return Validation(metric, score, every, self.settings.patience)


def _write_adapter(trainer: Trainer, folder: str, base: str | None) -> None:
    engine, merged = trainer.engine, trainer.objective.exported(trainer.engine.gather).weights
    names = [name.removeprefix("model.") for name in engine.parameters]
    trained = {name: engine.gather(f"model.{name}") if "blocks." in name else merged(name) for name in names}
    if dist.get_rank() == 0:
        write_adapter(folder, trainer.objective.model, trained, base)

"""pfm's trainer, with the defaults that a recipe gets."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import pfm_core
from pfm_core.models.blueprint import Blueprint
from pfm_core.objectives.pretraining import Pretraining
from pfm_core.objectives.series import Series
from pfm_core.training.defaults import new_architecture, objective_of, pretraining_schedule, training_context
from pfm_core.training.loop import Trainer
from pfm_core.training.pulse import Pulse
from pfm_core.training.ranks import local_device
from pfm_core.training.settings import Pretrain


@dataclass
class Result:
    stats: dict
    loss: float | None
    tokens_per_second: float
    first_step_seconds: float  # which hold those of compiling


def read_log(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def steady_rate(folder):
    """Tokens per second over the second half of a run."""
    log = read_log(folder)
    middle, last = log[len(log) // 2], log[-1]
    return (last["tokens"] - middle["tokens"]) / (last["seconds"] - middle["seconds"])


def train(corpus, vocab_size=None, score=True, **settings):
    torch.compiler.reset()
    settings = Pretrain(**settings)
    architecture = new_architecture(settings, 0, vocab_size or corpus.tokenizer.vocab_size)
    schedule, _ = pretraining_schedule(settings, architecture, corpus.sizes, {"all": 1})
    aim = objective_of(settings, architecture)
    start = Blueprint.new(aim.adapt(architecture), corpus.tokenizer, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        series = Series(corpus.mixture(training_context(settings, architecture)), corpus.tokenizer, aim, seed=0)
        objective = Pretraining.of(start.model, series)
        _, stats = Trainer(objective, start.weights, schedule, settings, folder, Pulse()).train()
        device = local_device()
        loss = corpus.loss(pfm_core.load(folder).to(device), architecture.context, device) if score else None
        return Result(stats, loss, steady_rate(folder), read_log(folder)[0]["seconds"])

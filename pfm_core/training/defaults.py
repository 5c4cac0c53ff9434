"""What a recipe leaves open, worked out from the model's size and the corpus."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.models.settings import SIZES, nominal_parameters
from pfm_core.objectives.settings import Objective
from pfm_core.tasks import CHATTING, ONLINE
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Finetune, Pretrain, Training

if TYPE_CHECKING:
    from pfm_core.models.blueprint import Blueprint

TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022
MAX_EPOCHS = 4  # repeated data is nearly as good as new up to here (Muennighoff et al., 2023)
COUNTING_CONTEXT = 1024
_CONTINUED_RATE = 0.25  # of the rate that the model was made with
_VALUE_STEP = 0.3  # the most by which a step moves the output of PPO's value head
_TUNED_WIDTH = 128  # at which the rates below are given

BySource = Mapping[str, float]


def _rounded(number: float) -> float:
    return float(f"{number:.2g}")


def _rates(optimizer: str, architecture: Architecture) -> dict[str, float]:
    """For a new model. Muon's steps have the same spectral norm at any width, so its rate stays."""
    narrower = _TUNED_WIDTH / architecture.width
    # An embedding that is also the head gets a noisy gradient if few tokens are targets.
    is_noisy = architecture.tied and architecture.output != "next"
    embedding = architecture.embedding_scale / (10 if is_noisy else 3)
    return {
        "matrix": 0.02 if optimizer == "muon" else _rounded(3e-3 * narrower**0.75),
        "embedding": embedding,
        "position": embedding / (12 if is_noisy else 1),  # or the waves that it starts with would not last
        "head": 0.006 * narrower**0.5,
        "vector": (0.005 if is_noisy else 0.02) * narrower**0.5,
    }


def _weight_decay(settings: Training, optimizer: str, architecture: Architecture) -> float:
    """It acts through the rate. Muon's doesn't fall with the width, so the decay has to."""
    usual = _rounded(0.1 * min(1, _TUNED_WIDTH / architecture.width)) if optimizer == "muon" else 0.1
    return usual if settings.weight_decay is None else settings.weight_decay


def new_architecture(settings: Pretrain, corpus_tokens: int, vocab_size: int) -> Architecture:
    affordable = [size for size in SIZES if TOKENS_PER_PARAMETER * nominal_parameters(size) <= corpus_tokens]
    try:
        return settings.model.architecture(settings.model.size or ["1m", *affordable][-1], vocab_size)
    except ValueError as error:
        raise Mistake(f"pretrain.model: {error}.") from None


def objective_of(settings: Pretrain, architecture: Architecture) -> Objective:
    try:
        return settings.objective.settled(architecture)
    except ValueError as error:
        raise Mistake(f"pretrain.objective: {error}.") from None


def training_context(settings: Pretrain, architecture: Architecture) -> int:
    """The tokens of text in a sequence, which leave room for the objective's special tokens.

    A model that we start from may be trained on shorter sequences than it can read.
    """
    context = settings.model.context or min(architecture.context, 2048 if settings.origin else math.inf)
    if context > architecture.context:
        raise Mistake(f"pretrain.model.context: {settings.origin} reads at most {architecture.context} tokens.")
    if (added := objective_of(settings, architecture).method.added) and context < added + 2:
        raise Mistake(f"pretrain.model.context: {architecture.family} needs at least {added + 2} tokens.")
    return int(context) - added


def phases_by_token(settings: Pretrain, weights: BySource, tokens: int) -> dict[int, BySource]:
    """The sources' weights, by the token from which they hold. A phase that is never reached is left out."""
    phases: dict[int, BySource] = {0: weights}
    for number, phase in enumerate(settings.phases):
        start = phase.after if isinstance(phase.after, int) else round(phase.after * tokens)
        if start < max(phases):
            raise Mistake(f"pretrain.phases.{number}.after: it comes before the phase above it. List them in order.")
        phases[start] = {**weights, **phase.weights}
    return {start: each for start, each in phases.items() if start < tokens}


def epochs_per_source(tokens: int, sizes: Mapping[str, int], phases: Mapping[int, BySource]) -> dict[str, float]:
    epochs = {source: 0.0 for source, size in sizes.items() if size}
    for start, stop in itertools.pairwise([*phases, tokens]):
        if not (weighted := sum(size * phases[start][source] for source, size in sizes.items())):
            raise Mistake("pretrain.phases: a phase gives the weight 0 to every source that has tokens.")
        for source in epochs:
            epochs[source] += (stop - start) * phases[start][source] / weighted
    return epochs


def _budget(settings: Pretrain, wanted: int, sizes: Mapping[str, int], weights: BySource) -> int:
    """The most tokens, up to `wanted`, that repeat no source too often. A trained model gets one pass."""
    low, high = 1, wanted
    while low < high:
        tokens = (low + high + 1) // 2
        epochs = epochs_per_source(tokens, sizes, phases_by_token(settings, weights, tokens))
        fits = max(epochs.values()) <= (1 if settings.origin else MAX_EPOCHS)
        low, high = (tokens, high) if fits else (low, tokens - 1)
    return low


def pretraining_schedule(
    settings: Pretrain, architecture: Architecture, sizes: Mapping[str, int], weights: BySource
) -> tuple[Schedule, dict[int, BySource]]:
    """The schedule, and the sources' weights by the sequence from which they hold. `sizes` are in tokens."""
    optimal = TOKENS_PER_PARAMETER * architecture.matrix_parameters
    tokens = settings.tokens or _budget(settings, optimal, sizes, weights)
    # The best batch grows with the root of the budget. Past the usual budget it stays, so that a run can be extended.
    batch_tokens = settings.batch_tokens or 2 ** round(math.log2(3 * math.sqrt(min(tokens, optimal))))
    context = training_context(settings, architecture)
    method = objective_of(settings, architecture).method
    batch_size = max(1, batch_tokens // (context + method.added))
    batch_size += batch_size % 2 * method.pairs  # two sequences exchange the second texts of their pairs
    step_tokens = batch_size * context
    steps = math.ceil(tokens / step_tokens) if settings.tokens else max(1, tokens // step_tokens)
    phases = {start // step_tokens: each for start, each in phases_by_token(settings, weights, tokens).items()}

    optimizer = settings.optimizer or ("adamw" if settings.origin else "muon")
    rates = _rates(optimizer, architecture)
    fresh = not settings.origin
    schedule = Schedule(
        steps=steps,
        batch_size=batch_size,
        optimizer=optimizer,
        learning_rate=settings.learning_rate or _rounded(rates["matrix"] / (1 if fresh else 10)),
        relative_rates=_relative(rates) if fresh else _relative_when_trained(optimizer, architecture),
        weight_decay=_weight_decay(settings, optimizer, architecture),
        warmup_steps=0 if fresh and optimizer == "muon" and not architecture.post_norm else min(steps // 20, 200),
        decay=None if settings.schedule == "cosine" else 0.5,
        pretraining=True,
        changes=tuple(done + 1 for done in phases if done),
    )
    return schedule, {done * batch_size: each for done, each in phases.items()}


def continuation_schedule(
    settings: Pretrain, architecture: Architecture, sizes: Mapping[str, tuple[int, int]], weights: BySource
) -> tuple[Schedule, dict[str, tuple[float, float]]]:
    """For training a model of this recipe on, given each source's new and old tokens. Also gives their weights.

    It reads the new tokens once, beside a replayed share of old ones, as in Ibrahim et al., 2024.
    """
    new, old = (sum(pair[age] * weights[source] for source, pair in sizes.items()) for age in (0, 1))
    replayed = min(1, settings.replay / (1 - settings.replay) * new / old) if old else 0  # of each old token
    one_pass = math.ceil(sum(pair[0] for pair in sizes.values()) * (1 + replayed * old / new))
    tokens = min(one_pass, settings.tokens or TOKENS_PER_PARAMETER * architecture.matrix_parameters)
    whole = settings.model_copy(update={"tokens": tokens, "phases": []})
    schedule, _ = pretraining_schedule(whole, architecture, {}, weights)
    rate = schedule.learning_rate if settings.origin else _rounded(schedule.learning_rate * _CONTINUED_RATE)
    schedule = replace(schedule, learning_rate=rate, warmup_steps=min(schedule.steps // 20, 200))
    return schedule, {source: (weight, float(f"{weight * replayed:.4g}")) for source, weight in weights.items()}


def counting_schedule(
    settings: Pretrain, architecture: Architecture, sizes: Mapping[str, int], weights: BySource
) -> tuple[Schedule, dict[int, BySource]]:
    """In sequences of `COUNTING_CONTEXT` tokens. A model that reads each document once has them all in one step."""
    objective = objective_of(settings, architecture)
    rate = settings.learning_rate or (
        0.1 if objective.kind == "cbow" else 0.05
    )  # for word2vec, twice those of its program
    if objective.method.reads_once:
        everything = sum(size // COUNTING_CONTEXT + 2 for size in sizes.values() if size)
        return Schedule(1, everything, "adagrad", rate, 0, 0, None), {0: dict.fromkeys(weights, 1)}
    tokens = settings.tokens or _budget(settings, 1 << 62, sizes, weights)
    batch_size = min(max(1, tokens // (200 * COUNTING_CONTEXT)), 1024)
    step_tokens = batch_size * COUNTING_CONTEXT
    steps = math.ceil(tokens / step_tokens) if settings.tokens else max(1, tokens // step_tokens)
    phases = {at // step_tokens * batch_size: each for at, each in phases_by_token(settings, weights, tokens).items()}
    return Schedule(steps, batch_size, "sgd", rate, 0, 0, decay=1), phases


def _relative(rates: Mapping[str, float]) -> dict[str, float]:
    return {role: _rounded(rate / rates["matrix"]) for role, rate in rates.items() if role != "matrix"}


def _relative_when_trained(optimizer: str, architecture: Architecture) -> dict[str, float]:
    """Everything outside Muon gets AdamW's one rate."""
    ratio = _rates("adamw", architecture)["matrix"] / _rates(optimizer, architecture)["matrix"]
    return dict.fromkeys(("embedding", "position", "head", "vector"), _rounded(ratio))


def scaled_to(schedule: Schedule, blueprint: "Blueprint") -> Schedule:
    """Raise the rate of a trained embedding that is larger than the blocks' matrices, or it would hardly move."""
    if not blueprint.model.architecture.attends:
        return schedule
    ratio = float(blueprint.weights("embedding.weight").std() / blueprint.weights("blocks.0.mlp.up.weight").std())
    rate = schedule.relative_rates["embedding"] * max(1, round(ratio))
    return replace(schedule, relative_rates={**schedule.relative_rates, "embedding": rate})


def validation_examples(settings: Finetune, examples: int) -> int:
    """How many of the training examples to set aside."""
    if isinstance(settings.validation, float):
        return min(examples - 1, math.ceil(settings.validation * examples))
    usual = settings.task == "reward" or (examples >= 1000 and settings.task not in ONLINE)
    wanted = usual or settings.patience or settings.metric or settings.validate_every
    return min(examples - 1, math.ceil(examples / 10), 1000) if wanted else 0


def samples(settings: Finetune) -> int:
    return settings.samples or (8 if settings.task == "grpo" else 1)


def updates(settings: Finetune) -> int:
    return settings.updates or (2 if settings.task == "ppo" else 1)


def _steps(settings: Finetune, examples: int) -> tuple[int, int]:
    """And the examples in each."""
    if settings.task in ONLINE:
        rounds = settings.epochs * examples / settings.batch_size if settings.epochs else 100
        rounds = math.ceil(settings.steps / updates(settings) if settings.steps else rounds)
        return rounds * updates(settings), settings.batch_size * samples(settings)
    batch_size, most = min(settings.batch_size, examples), 3 if settings.task in CHATTING else 10
    epochs = settings.epochs or min(most, max(2, math.ceil(100 * batch_size / examples)))
    return settings.steps or math.ceil(epochs * examples / batch_size), batch_size


def finetuning_schedule(
    settings: Finetune, architecture: Architecture, examples: int, new_head: bool = False
) -> Schedule:
    """The fewer weights are trained, the higher their rate. A new head, which starts at zero, has to catch up."""
    (steps, batch_size), optimizer = _steps(settings, examples), settings.optimizer or "adamw"
    narrower = min(1, _TUNED_WIDTH / architecture.width)
    relative = _relative_when_trained(optimizer, architecture)
    rate = 1e-3 * narrower**1.5
    rate = {"full": rate, "lora": 4 * rate}.get(settings.method, 5e-3 * narrower)
    if architecture.network == "vectors":  # a linear model of the mean vector
        rate = 1e-2
    rate *= {"dpo": 0.3, "ppo": 0.6, "grpo": 0.3}.get(settings.task, 1)  # they are to stay near where they start
    faster = {"head": max(1, 5e-3 * narrower**0.5 / rate) if new_head else 1}
    faster["embedding"] = 4 if settings.method == "prompt" else 1
    rate = settings.learning_rate or _rounded(rate / relative["head"])
    relative = {role: each * faster.get(role, 1) for role, each in relative.items()}
    return Schedule(
        steps=steps,
        batch_size=batch_size,
        optimizer=optimizer,
        learning_rate=rate,
        relative_rates=relative | {"value": _VALUE_STEP / architecture.width / rate},
        weight_decay=_weight_decay(settings, optimizer, architecture),
        warmup_steps=steps // 20,
        decay=0.95,
    )

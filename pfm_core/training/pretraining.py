"""Pretraining, as each rank runs it."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist

from pfm_core.inference.generation import generate
from pfm_core.inference.scoring import surprise
from pfm_core.models.architecture import Architecture
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.folder import open_model
from pfm_core.models.origin import read_tokenizer
from pfm_core.models.transformer import Transformer
from pfm_core.objectives.causal import Causal
from pfm_core.pieces import Store, read_table
from pfm_core.shards.mixture import Mixture, Phases
from pfm_core.tasks.perplexity import bits_per_byte
from pfm_core.training import ranks
from pfm_core.training.defaults import scaled_to
from pfm_core.training.loop import Trainer
from pfm_core.training.pulse import Pulse
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement


def pretrain(
    *,
    start: str,
    architecture: Architecture | None,
    store: Store,
    row_groups: str,
    held_out: str,
    phases: Phases,
    context: int,
    seed: int,
    schedule: Schedule,
    placement: Placement,
    folder: str,
    pulse: Pulse,
    parent: str | None = None,
    foreign: bool = False,
) -> tuple[dict[str, str], dict[str, Any]]:
    """Train the model in `start`, or a new one of `architecture` with the tokenizer in `start`.

    A `foreign` model was not made with this schedule's rates. `row_groups` and `held_out` are Parquet files.
    """
    new = architecture and Blueprint.new(architecture, read_tokenizer(start), seed)
    with nullcontext(new) if new else open_model(start) as blueprint:
        model, schedule = blueprint.model, scaled_to(schedule, blueprint.weights) if foreign else schedule
        ends = (model.tokenizer.bos_id, model.tokenizer.eos_id)
        mixture = Mixture(store, row_groups, phases, context, ends, seed)
        trainer = Trainer(Causal(model, mixture), blueprint.weights, schedule, placement, folder, pulse, parent)
        files, stats = trainer.train()

    in_step = trainer.arrangement.zero == 3  # where the model runs only if all ranks run it alike
    texts = read_table(held_out)["text"].to_pylist()
    with torch.compiler.set_stance("force_eager"):
        stats["bits_per_byte"] = _score(model.eval(), texts, in_step)
        if dist.get_rank() == 0 and not in_step:
            stats["sample"] = generate(model, "", max_tokens=64, temperature=0.7, seed=seed)
    return files, stats


def _score(model: Transformer, texts: list[str], in_step: bool) -> float | None:
    ours = float(surprise(model, texts if in_step else texts[dist.get_rank() :: dist.get_world_size()])[0].sum())
    nats = ours if in_step else sum(ranks.from_each(ours))
    return bits_per_byte(nats, len("".join(texts).encode())) if any(texts) else None

"""Pretraining, as each rank runs it."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import torch.distributed as dist

from pfm_core.inference.generation import generate
from pfm_core.inference.scoring import surprise
from pfm_core.models.architecture import Architecture
from pfm_core.models.folder import load_model
from pfm_core.models.origin import read_tokenizer
from pfm_core.models.transformer import Transformer
from pfm_core.objectives.causal import Causal
from pfm_core.pieces import Store
from pfm_core.shards.mixture import Mixture
from pfm_core.tasks.perplexity import bits_per_byte
from pfm_core.training.loop import OnStep, local_device, sum_over_ranks, train
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement


def pretrain(
    *,
    start: str,
    architecture: Architecture | None,
    store: Store,
    shards: str,
    weights: Mapping[str, float],
    context: int,
    seed: int,
    schedule: Schedule,
    placement: Placement,
    folder: str,
    on_step: OnStep,
) -> tuple[dict[str, str], dict[str, Any]]:
    """Train the model in `start`, or a new one of `architecture` with the tokenizer in `start`."""
    model = Transformer(architecture, read_tokenizer(start)).initialise(seed) if architecture else load_model(start)
    ends = (model.tokenizer.bos_id, model.tokenizer.eos_id)
    mixture = Mixture(store, Store(shards).get("row_groups.parquet"), weights, context, ends, seed)
    files, stats = train(Causal(model, mixture), schedule, placement, folder, on_step)

    exported = load_model(folder).to(local_device())  # score what users get, free of ZeRO's partitions
    stats["bits_per_byte"] = _held_out_score(exported, Store(shards).column("held_out.parquet", "text"))
    if dist.get_rank() == 0:
        stats["sample"] = generate(exported, "", max_tokens=64, temperature=0.7, seed=seed)
    return files, stats


def _held_out_score(model: Transformer, held_out: pa.Array) -> float | None:
    texts = held_out.to_pylist()
    [nats] = sum_over_ranks([surprise(model, texts[dist.get_rank() :: dist.get_world_size()])[0]])
    return bits_per_byte(nats, texts) if any(texts) else None

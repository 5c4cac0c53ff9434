"""The stages. Each says what it depends on, and runs a part of `pfm_core` on the cluster."""

from pfm_flows.listing import Listing
from pfm_flows.recipe import Recipe
from pfm_flows.stages.dedup import Dedup
from pfm_flows.stages.evaluate import Evaluate
from pfm_flows.stages.filter import Filter
from pfm_flows.stages.finetune import Finetune
from pfm_flows.stages.ingest import Ingest
from pfm_flows.stages.pretrain import Adopt, Pretrain
from pfm_flows.stages.shard import Shard
from pfm_flows.stages.stage import Inputs, Stage
from pfm_flows.stages.tokenizer import Tokenizer

__all__ = ["Inputs", "Stage", "stages_of"]


def stages_of(recipe: Recipe, listing: Listing) -> list[Stage]:
    """Each stage comes after those that it needs."""
    stages: list[Stage] = [Adopt(recipe, listing)]
    if recipe.sources:
        stages = [stage(recipe, listing) for stage in (Ingest, Filter, Dedup, Tokenizer, Shard, Pretrain)]
    stages += [Finetune(recipe, listing, name) for name in recipe.finetune]
    return stages + [Evaluate(recipe, listing, name) for name in recipe.evaluate]

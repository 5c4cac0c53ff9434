"""The stages. Each says what it depends on, and runs a part of `pfm_core` on the cluster."""

from pfm_flows.stages.count import Count
from pfm_flows.stages.dedup import Dedup
from pfm_flows.stages.evaluate import Evaluate
from pfm_flows.stages.filter import Filter
from pfm_flows.stages.finetune import Finetune
from pfm_flows.stages.ingest import Ingest
from pfm_flows.stages.pretrain import Adopt, Pretrain
from pfm_flows.stages.promote import Promote
from pfm_flows.stages.shard import Shard
from pfm_flows.stages.stage import Inputs, Occasion, Stage
from pfm_flows.stages.tokenizer import Tokenizer

__all__ = ["Inputs", "Occasion", "Stage", "stages_of"]


def stages_of(occasion: Occasion) -> list[Stage]:
    """Each stage comes after those that it needs."""
    recipe = occasion.recipe
    stages: list[Stage] = [Adopt(occasion)]
    if recipe.sources:
        last = Pretrain if recipe.pretrain.model.sketch().is_neural else Count
        stages = [stage(occasion) for stage in (Ingest, Filter, Dedup, Tokenizer, Shard, last)]
    stages += [Finetune(occasion, name) for name in recipe.finetune]
    stages += [Evaluate(occasion, name) for name in recipe.evaluate]
    if recipe.promote is not None or recipe.on_new_data == "continue":
        stages.append(Promote(occasion, stages))
    return stages

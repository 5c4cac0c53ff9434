"""One rank of a plain process group, which trains each scenario given as JSON. Also the reference."""

import json
import os
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from pfm_core.models.settings import Shape
from pfm_core.models.transformer import Transformer
from pfm_core.objectives.prediction import Prediction
from pfm_core.shards.packing import pack
from pfm_core.training.schedule import Schedule
from pfm_tokenizers import train_bpe
from samples import stories

SCHEDULE = Schedule(steps=8, batch_size=5, learning_rate=0.01, weight_decay=0.1, clip=0.5)


class Ragged(Prediction):
    """Documents of uneven lengths, so that ranks and micro-batches have uneven numbers of targets."""

    def __init__(self):
        shape = Shape(layers=2, width=20, heads=2, context=32)
        super().__init__(Transformer(shape.architecture("1m", 301), train_bpe(stories(20), 301)).initialise(0))

    def prepare(self, places):
        generators = [random.Random(place) for place in places]
        documents = [rng.choices(range(40), k=rng.randint(2, 30)) for rng in generators]
        return pack([ids[:-1] for ids in documents], [ids[1:] for ids in documents])

    def tokens_before(self, place):
        return 16 * place


def reference():
    """The losses and final weights of a loop with no DeepSpeed in it."""
    objective, losses = Ragged(), []
    groups = [[each for each in objective.parameters() if each.ndim == rank] for rank in (2, 1)]
    adam = torch.optim.AdamW(
        [{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "weight_decay": 0}], betas=(0.9, 0.95)
    )
    for step in range(1, SCHEDULE.steps + 1):
        batch = objective.prepare(range((step - 1) * 5, step * 5))
        loss = objective(batch)["cross_entropy"] / objective.counts(batch)["cross_entropy"]
        adam.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(objective.parameters(), SCHEDULE.clip) > SCHEDULE.clip
        for group in adam.param_groups:
            group["lr"] = SCHEDULE.rate_at(step)
        adam.step()
        losses.append(loss.item())
    return losses, objective.model.state_dict()


if __name__ == "__main__":
    from pfm_core.training.loop import train
    from pfm_core.training.settings import Placement

    meeting, scenarios = sys.argv[1], json.loads(sys.argv[2])
    dist.init_process_group("gloo", meeting, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    for folder, placement in scenarios.items():
        _, stats = train(Ragged(), SCHEDULE, Placement(**placement), folder, lambda record: None)
        if dist.get_rank() == 0:
            Path(folder, "stats.json").write_text(json.dumps(stats))
    dist.destroy_process_group()

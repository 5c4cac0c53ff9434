"""One rank of a plain process group, which trains each scenario given as JSON. Also what the scenarios train."""

import json
import os
import random
import signal
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.multiprocessing.reductions import StorageWeakRef

from core import families, finetunes
from pfm_core.errors import Failure
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.settings import Shape
from pfm_core.objectives.prediction import Prediction
from pfm_core.shards.packing import Reading, pack
from pfm_core.training.schedule import Schedule
from pfm_tokenizers import train_tokenizer
from samples import stories

RELATIVE = {"embedding": 2, "head": 0.5, "vector": 0.25}
SCHEDULE = Schedule(8, 5, "muon", 0.01, 0.1, 1, 0.4, RELATIVE, clip=0.5, pretraining=True)
TOKENIZER = train_tokenizer(stories(20), 301)


def blueprint(tied=True, layers=2):
    architecture = Shape(layers=layers, width=20, heads=2, kv_heads=1, context=32, tied=tied).architecture("1m", 301)
    return families.randomised(Blueprint.new(architecture, TOKENIZER, 0))


class Ragged(Prediction):
    """Documents of uneven lengths, so that ranks and micro-batches have uneven numbers of targets.

    `faults` maps a step to what befalls its first example, and so just one rank.
    """

    def __init__(self, model, faults=()):
        super().__init__(model, 29)
        self.faults = {(int(step) - 1) * SCHEDULE.batch_size: fault for step, fault in dict(faults).items()}

    def prepare(self, places):
        generators = [random.Random(place) for place in places]
        documents = [rng.choices(range(40), k=rng.randint(2, 30)) for rng in generators]
        fault = next((self.faults[place] for place in places if place in self.faults), None)
        return pack([Reading(ids[:-1], ids[1:]) for ids in documents]), fault

    def counts(self, batch):
        return super().counts(batch[0])

    def forward(self, batch):
        loss, fault = super().forward(batch[0])["cross_entropy"], batch[1]
        if fault == "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)
        factor = {"nan": torch.nan, "huge": 1000}.get(fault, 1)
        return {"cross_entropy": loss * factor + 1000 * (fault == "high")}

    def tokens_before(self, place):
        return 16 * place


def record_gradients(trainer, folder, at=1):
    """Store this rank's slices of a step's gradient, as the optimiser gets them."""
    optimiser, usual = trainer.engine.optimiser, trainer.engine.optimiser.step

    def step(gradients, number):
        if number == at:
            starts = {name: optimiser.state[f"weight:{name}"].start for name in gradients}
            slices = {f"{name}:{starts[name]}": values.clone() for name, values in gradients.items() if len(values)}
            save_file(slices, f"{folder}/gradients-{dist.get_rank()}.safetensors")
        return usual(gradients, number)

    optimiser.step = step


def watch_gathered(module):
    """The most whole matrices that were ever in memory together, whoever held on to them."""
    seen, peak = {}, [0]

    def look(*_):
        for name, each in module.named_parameters():
            if each.ndim == 2 and each.numel():
                seen[name] = StorageWeakRef(each.untyped_storage())
        peak[0] = max(peak[0], sum(not storage.expired() for storage in seen.values()))

    for each in module.modules():
        each.register_forward_hook(look, prepend=True)
    return peak


def run(folder, scenario):
    from pfm_core.training.loop import Trainer
    from pfm_core.training.pulse import Pulse, Stopped
    from pfm_core.training.settings import Placement

    Path(folder).mkdir(exist_ok=True)
    (pulse := Pulse()).stop_on_sigterm()
    if "task" in scenario:
        return finetunes.run(folder, scenario, pulse)
    if "family" in scenario:
        objective, weights, schedule = families.training(
            scenario.pop("family"), scenario.pop("texts"), scenario.pop("new", False)
        )
    else:
        start, schedule = blueprint(**scenario.pop("model", {})), replace(SCHEDULE, **scenario.pop("schedule", {}))
        objective, weights = Ragged(start.model, scenario.pop("faults", {})), start.weights
    trainer = Trainer(objective, weights, schedule, Placement(**scenario), folder, pulse)
    record_gradients(trainer, folder)
    gathered = watch_gathered(objective) if scenario.get("zero") == 3 else [None]
    try:
        return trainer.train()[1] | {"gathered": gathered[0]}
    except (Stopped, Failure) as error:
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    meeting, scenarios = sys.argv[1], json.loads(sys.argv[2])
    backend = "nccl" if os.environ["DS_ACCELERATOR"] == "cuda" else "gloo"
    dist.init_process_group(backend, meeting, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
    for folder, scenario in scenarios.items():
        Path(folder, f"stats-{dist.get_rank()}.json").write_text(json.dumps(run(folder, scenario)))
    dist.destroy_process_group()

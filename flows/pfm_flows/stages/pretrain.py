"""Pretrain a new model, continue one, or take one as it is."""

import functools
from dataclasses import asdict
from typing import Any

from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.training.schedule import (
    Schedule,
    epochs_per_source,
    new_architecture,
    pretraining_schedule,
    training_context,
)
from pfm_flows.stages.job import Job
from pfm_flows.stages.stage import Inputs, Output, Stage
from pfm_flows.stages.tokenizer import Tokenizer, estimated_bytes

_BYTES_PER_TOKEN = 4  # for estimates


class Adopt(Stage):
    """`pretrain: {from: ...}` without sources."""

    name = "pretrain"

    @functools.cached_property
    def pinned(self) -> tuple[str, str]:
        return origin.pin(str(self.recipe.pretrain.origin), origin.MODEL)

    def outside_inputs(self) -> dict[str, str]:
        return {"the model in pretrain.from": self.pinned[1]} if self.recipe.pretrain.origin else {}

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        return {"from": self.pinned[0]}

    def check(self) -> None:
        origin.read_architecture(self.pinned[0])

    def run(self, job: Job) -> Output:
        from pfm_core.models.folder import load_model, save_model

        model = load_model(self.pinned[0])
        return Output.of_folder(save_model(model, model.state_dict(), job.folder), {"from": self.pinned[0]})


class Pretrain(Adopt):
    needs = ("shard", "tokenizer")

    @property
    def weights(self) -> dict[str, float]:
        return {name: source.weight for name, source in self.recipe.sources.items()}

    def _sizes(self, inputs: Inputs) -> dict[str, int]:
        """Each source's tokens, with the start token of each document; estimated until there are shards."""
        if "shard" not in inputs:
            return {name: size // _BYTES_PER_TOKEN + 1 for name, size in estimated_bytes(self.listing).items()}
        return {name: each["tokens"] + each["documents_out"] for name, each in inputs["shard"].stats["sources"].items()}

    def _resolve(self, inputs: Inputs) -> tuple[Architecture, int, Schedule]:
        settings, sizes = self.recipe.pretrain, self._sizes(inputs)
        if settings.origin:
            architecture = origin.read_architecture(self.pinned[0])
        else:
            made = (
                inputs["tokenizer"].stats
                if "tokenizer" in inputs
                else Tokenizer(self.recipe, self.listing).settings(inputs)
            )
            architecture = new_architecture(settings, sum(sizes.values()), made.get("vocab_size", 32768))
        context = training_context(settings, architecture)
        return architecture, context, pretraining_schedule(settings, architecture, sizes, self.weights)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        architecture, context, schedule = self._resolve(inputs)
        return {
            "model": asdict(architecture) | {"context": context},
            "tokens": schedule.steps * schedule.batch_size * context,
            "batch_tokens": schedule.batch_size * context,
            "learning_rate": schedule.learning_rate,
            "weight_decay": schedule.weight_decay,
            "weights": self.weights,
            "seed": self.recipe.seed,
        }

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        (architecture, _, schedule), shown = self._resolve(inputs), self.settings(inputs)
        shown["model"] = {key: shown["model"][key] for key in ("family", "layers", "width", "heads", "context")}
        epochs = epochs_per_source(shown["tokens"], self._sizes(inputs), shown.pop("weights"))
        return shown | {
            "steps": schedule.steps,
            "parameters": architecture.matrix_parameters,
            "flops": float(f"{architecture.training_flops_per_token * shown['tokens']:.2g}"),
            "epochs": {source: float(f"{passes:.3g}") for source, passes in epochs.items()},
            "estimated": None if "shard" in inputs else "from the sizes of the files",
        }

    def check(self) -> None:
        self._resolve({})

    def run(self, job: Job) -> Output:
        settings = self.recipe.pretrain
        architecture, context, schedule = self._resolve(job.inputs)
        return job.train(
            "pfm_core.training.pretraining:pretrain",
            settings.workers,
            start=self.pinned[0] if settings.origin else job.inputs["tokenizer"].path,
            architecture=None if settings.origin else architecture,
            store=job.store,
            shards=job.inputs["shard"].path,
            weights=self.weights,
            context=context,
            seed=self.recipe.seed,
            schedule=schedule,
            placement=settings,
        )

"""Pretrain a new model, continue one, or take one as it is."""

import functools
import json
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.models.settings import SIZES
from pfm_core.pieces import read_table
from pfm_core.redaction import redacted
from pfm_core.training import defaults, history
from pfm_core.training.arrangement import Workload
from pfm_core.training.hardware import Hardware
from pfm_flows.engines.cluster import Cluster
from pfm_flows.engines.resources import Resources
from pfm_flows.lineage import Leg, Lineage
from pfm_flows.listing import Listing
from pfm_flows.stages.continuation import Continuation
from pfm_flows.stages.course import Course
from pfm_flows.stages.job import Job
from pfm_flows.stages.stage import Inputs, Output, Stage
from pfm_flows.stages.tokenizer import Tokenizer, estimated_bytes
from pfm_flows.stages.trunk import Trunk
from pfm_flows.workspace import Artifact, key_of

_BYTES_PER_TOKEN = 4  # for estimates


class Adopt(Stage):
    """`pretrain: {from: ...}` without sources."""

    name = "pretrain"
    version = 2

    @functools.cached_property
    def pinned(self) -> tuple[str, str]:
        return origin.pin(str(self.recipe.pretrain.origin), origin.MODEL)

    def outside_inputs(self) -> dict[str, str]:
        return {"the model in pretrain.from": self.pinned[1]} if self.recipe.pretrain.origin else {}

    def sketch(self) -> Architecture:
        """The model, in all that doesn't depend on the corpus."""
        settings = self.recipe.pretrain
        return origin.read_architecture(self.pinned[0]) if settings.origin else settings.model.sketch()

    def outcome(self) -> Architecture:
        """A sketch of the model that the stage leaves."""
        own = self.sketch()
        return defaults.objective_of(self.recipe.pretrain, own).adapt(own) if self.recipe.sources else own

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        return {"from": redacted(self.pinned[0])}

    def check(self, inputs: Inputs) -> None:
        origin.read_architecture(self.pinned[0])

    def run(self, job: Job) -> Output:
        from pfm_core.models.folder import load_model, save_model

        model = load_model(self.pinned[0])
        return Output.of_folder(save_model(model, job.folder), {"from": redacted(self.pinned[0])})


class Pretrain(Adopt):
    version = 3
    needs = ("shard", "tokenizer")

    @property
    def weights(self) -> dict[str, float]:
        return {name: source.weight for name, source in self.recipe.sources.items()}

    def sizes(self, inputs: Inputs) -> dict[str, int]:
        """Each source's tokens, with the start token of each document; estimated until there are shards."""
        if "shard" not in inputs:
            return {name: size // _BYTES_PER_TOKEN + 1 for name, size in estimated_bytes(self.listing).items()}
        return {name: each["tokens"] + each["documents_out"] for name, each in inputs["shard"].stats["sources"].items()}

    def course(self, inputs: Inputs) -> Course:
        settings, sizes = self.recipe.pretrain, self.sizes(inputs)
        if self.recipe.on_new_data == "continue" and "shard" in inputs:
            production = self.occasion.production
            if found := Continuation.find(production, inputs["shard"], lambda base: self._suits(base, inputs)):
                return Course.continuing(found, settings, self.weights, self.recipe.seed)
        architecture = self.sketch() if settings.origin else self.new_architecture(inputs)
        if not architecture.is_neural:
            raise Mistake(f"pretrain.from: a {architecture.family} model cannot be trained on. Make a new one.")
        return Course.first(architecture, settings, sizes, self.weights, self.recipe.seed)

    def new_architecture(self, inputs: Inputs) -> Architecture:
        made = inputs["tokenizer"].stats if "tokenizer" in inputs else Tokenizer(self.occasion).settings(inputs)
        corpus_tokens = sum(self.sizes(inputs).values())
        return defaults.new_architecture(self.recipe.pretrain, corpus_tokens, made.get("vocab_size", 32768))

    def check_tokenizer(self, course: Course) -> None:
        """One that we train has all that the family needs."""
        if (stage := Tokenizer(self.occasion)).borrowed:
            try:
                course.objective.check(course.architecture, origin.read_tokenizer(stage.pinned[0]))
            except ValueError as error:
                raise Mistake(f"The tokenizer of {redacted(stage.borrowed)} cannot serve: {error}.") from None

    def _suits(self, base: Artifact, inputs: Inputs) -> bool:
        """Whether the recipe still asks for that model's tokenizer, shape and starting point."""
        theirs = {name: digest for name, digest in base.identity["inputs"].items() if name != "the output of shard"}
        if theirs != {"the output of tokenizer": inputs["tokenizer"].digest} | self.outside_inputs():
            return False
        shape, vocab_size = self.recipe.pretrain.model, inputs["tokenizer"].stats["vocab_size"]
        for size in [shape.size] if shape.size else SIZES:  # by default it grows with the corpus
            with suppress(ValueError):
                own = shape.architecture(size, vocab_size)
                asked = self.recipe.pretrain.objective.settled(own).adapt(own).choices()
                if json.loads(json.dumps(asked)) == base.identity["settings"]["model"]:
                    return True
        return bool(self.recipe.pretrain.origin)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        course = self.course(inputs)
        context = course.context + course.objective.method.added
        rates = ("optimizer", "learning_rate", "relative_rates", "weight_decay", "warmup_steps")
        return {
            "model": course.architecture.choices() | {"context": context},
            "objective": course.objective.model_dump(exclude_none=True),
            "tokens": course.tokens,
            "batch_tokens": course.schedule.batch_size * context,
            **{name: getattr(course.schedule, name) for name in rates},
            "schedule": self.recipe.pretrain.schedule,
            "phases": course.phases_by_token,
            "seed": course.seed,
        } | ({"continues": course.continuation.base.digest[:16]} if course.continuation else {})

    @functools.cached_property
    def _survey(self) -> tuple[Resources, Hardware]:
        with Cluster(self.recipe.cluster.address) as cluster:
            return cluster.survey()

    def _costs(self, course: Course) -> dict[str, Any]:
        """Raises a `Mistake` if the cluster cannot hold the run."""
        (resources, hardware), settings = self._survey, self.recipe.pretrain
        workers = resources.count(resources.wanted(settings.workers, None))
        on_machines = (hardware, workers, resources.on_one_node(workers))
        workload = Workload(course.architecture, course.schedule, course.context, course.context, *on_machines)
        arrangement = workload.arrange(settings)
        on_gpu, on_host = workload.memory(arrangement)
        return {
            "placement": {name: value for name, value in asdict(arrangement).items() if value is not False},
            "flops": float(f"{workload.flops:.2g}"),
            "bytes_per_worker": float(f"{on_gpu or on_host:.2g}"),
            "seconds": float(f"{workload.seconds(arrangement.precision):.2g}"),
        }

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        base = self.recipe.on_new_data == "continue" and self.occasion.production.artifact("pretrain")
        if base and "shard" not in inputs and "tokenizer" in inputs and self._suits(base, inputs):
            return {"continues": base.path, "tokens": "known after shard", "replay": self.recipe.pretrain.replay}
        course, shown = self.course(inputs), self.settings(inputs)
        shown["model"] = {key: shown["model"][key] for key in ("family", "layers", "width", "heads", "context")}
        if course.continuation:
            shown["continues"] = course.continuation.base.path
        try:
            costs = self._costs(course)
        except Mistake as error:  # which `check` raises, if this stage is to run
            costs = {"placement": str(error)}
        return {key: value for key, value in shown.items() if key not in ("phases", "relative_rates")} | {
            "steps": course.schedule.steps,
            "parameters": course.architecture.parameters,
            "epochs": course.epochs,
            **costs,
            "estimated": None if "shard" in inputs else "from the sizes of the files",
        }

    def check(self, inputs: Inputs) -> None:
        self.check_tokenizer(course := self.course(inputs))
        try:
            self._costs(course)
        except Mistake as error:
            raise Mistake(str(error) if str(error).startswith("cluster.") else f"pretrain: {error}") from None

    def reason(self, inputs: Inputs, last: Artifact) -> str | None:
        found = self.course(inputs).continuation
        if not found or inputs["shard"].digest in last.identity["inputs"].values():
            return None
        new = sum(new for new, _ in found.sizes.values())
        return (
            f"the corpus changed; {new:,} tokens are new to {self.workspace.folder_of(found.base)}, which is trained on"
        )

    def head_start(self, inputs: Inputs, identity: dict[str, Any], folder: str) -> str | None:
        course = self.course(inputs)
        return Trunk.of(identity, course.schedule, course.phases).parent(folder)

    def run(self, job: Job) -> Output:
        settings, course = self.recipe.pretrain, self.course(job.inputs)
        self.listing.freeze(self.recipe, key_of(job.identity))
        Trunk.of(job.identity, course.schedule, course.phases).record(job.folder)
        lineage = self.lineage(job, course)
        lineage.write(job.folder)
        if course.continuation:
            start = course.continuation.base.path
        else:
            start = job.sharing.location(self.pinned[0]) if settings.origin else job.inputs["tokenizer"].path
        output = job.train(
            "pfm_core.training.pretraining:pretrain",
            usual_workers=None,
            start=start,
            architecture=None if settings.origin or course.continuation else course.architecture,
            objective=course.objective,
            foreign=bool(settings.origin),
            store=job.store,
            row_groups=job.store.url(lineage.legs[-1].listing),
            held_out=f"{job.inputs['shard'].path}/held_out.parquet",
            phases=course.phases,
            context=course.context,
            seed=course.seed,
            schedule=course.schedule,
            placement=settings,
            parent=None if job.forced else self.head_start(job.inputs, job.identity, job.folder),
        )
        output.stats.update(epochs=course.epochs, flops=course.flops, continued_from=lineage.base)
        return output

    def stored_listing(self, inputs: Inputs, course: Course) -> str:
        """The table of row groups, by the streams that the course's phases name."""
        listing = read_table(f"{inputs['shard'].path}/row_groups.parquet")
        return self.workspace.store.put(
            "listings", course.continuation.relabelled(listing) if course.continuation else listing
        )

    def lineage(self, job: Job, course: Course) -> Lineage:
        shards, found, schedule = job.inputs["shard"].path, course.continuation, course.schedule
        stored = self.stored_listing(job.inputs, course)
        phases = [(place, dict(weights)) for place, weights in course.phases.items()]
        folder, tokenizer = map(self.workspace.folder_of, (job.folder, job.inputs["tokenizer"].path))
        leg = Leg(folder, stored, phases, course.context, course.seed, schedule.batch_size, schedule.steps, [])
        pieces = [each["piece"] for each in storage.read_json(f"{shards}/origins.json")]
        return Lineage([*(found.lineage.legs if found else ()), leg], tokenizer, pieces)

    def tidy(self, job: Job) -> None:
        Listing.thaw(self.recipe, key_of(job.identity))
        course = self.course(job.inputs)
        history.prune(job.folder, 0, 0 if course.continuation else course.schedule.stable_until)

"""Pretrain a new model, continue one, or take one as it is."""

import functools
from dataclasses import asdict, dataclass
from typing import Any

from pfm_core.errors import Mistake
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.training import defaults, history
from pfm_core.training.arrangement import Workload
from pfm_core.training.hardware import Hardware
from pfm_core.training.schedule import Schedule
from pfm_flows.engines.cluster import Cluster
from pfm_flows.engines.resources import Resources
from pfm_flows.stages.job import Job
from pfm_flows.stages.lineage import Lineage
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

    def check(self, inputs: Inputs) -> None:
        origin.read_architecture(self.pinned[0])

    def run(self, job: Job) -> Output:
        from pfm_core.models.folder import load_model, save_model

        model = load_model(self.pinned[0])
        return Output.of_folder(save_model(model, job.folder), {"from": self.pinned[0]})


@dataclass(frozen=True)
class Course:
    """A pretraining, with all that the recipe left open settled."""

    architecture: Architecture
    context: int
    schedule: Schedule
    phases: dict[int, defaults.BySource]  # by the sequence from which they hold

    @property
    def tokens(self) -> int:
        return self.schedule.steps * self.schedule.batch_size * self.context


class Pretrain(Adopt):
    version = 2
    needs = ("shard", "tokenizer")

    @property
    def weights(self) -> dict[str, float]:
        return {name: source.weight for name, source in self.recipe.sources.items()}

    def _sizes(self, inputs: Inputs) -> dict[str, int]:
        """Each source's tokens, with the start token of each document; estimated until there are shards."""
        if "shard" not in inputs:
            return {name: size // _BYTES_PER_TOKEN + 1 for name, size in estimated_bytes(self.listing).items()}
        return {name: each["tokens"] + each["documents_out"] for name, each in inputs["shard"].stats["sources"].items()}

    def _course(self, inputs: Inputs) -> Course:
        settings, sizes = self.recipe.pretrain, self._sizes(inputs)
        if settings.origin:
            architecture = origin.read_architecture(self.pinned[0])
        else:
            made = (
                inputs["tokenizer"].stats
                if "tokenizer" in inputs
                else Tokenizer(self.recipe, self.listing).settings(inputs)
            )
            architecture = defaults.new_architecture(settings, sum(sizes.values()), made.get("vocab_size", 32768))
        schedule, phases = defaults.pretraining_schedule(settings, architecture, sizes, self.weights)
        return Course(architecture, defaults.training_context(settings, architecture), schedule, phases)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        course = self._course(inputs)
        rates = ("optimizer", "learning_rate", "relative_rates", "weight_decay", "warmup_steps")
        return {
            "model": asdict(course.architecture) | {"context": course.context},
            "tokens": course.tokens,
            "batch_tokens": course.schedule.batch_size * course.context,
            **{name: getattr(course.schedule, name) for name in rates},
            "schedule": self.recipe.pretrain.schedule,
            "phases": {f"from token {place * course.context}": each for place, each in course.phases.items()},
            "seed": self.recipe.seed,
        }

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
        course, shown = self._course(inputs), self.settings(inputs)
        shown["model"] = {key: shown["model"][key] for key in ("family", "layers", "width", "heads", "context")}
        by_token = {place * course.context: each for place, each in course.phases.items()}
        epochs = defaults.epochs_per_source(course.tokens, self._sizes(inputs), by_token)
        try:
            costs = self._costs(course)
        except Mistake as error:  # which `check` raises, if this stage is to run
            costs = {"placement": str(error)}
        return {key: value for key, value in shown.items() if key not in ("phases", "relative_rates")} | {
            "steps": course.schedule.steps,
            "parameters": course.architecture.matrix_parameters + course.architecture.input_parameters,
            "epochs": {source: float(f"{passes:.3g}") for source, passes in epochs.items()},
            **costs,
            "estimated": None if "shard" in inputs else "from the sizes of the files",
        }

    def check(self, inputs: Inputs) -> None:
        course = self._course(inputs)
        try:
            self._costs(course)
        except Mistake as error:
            raise Mistake(str(error) if str(error).startswith("cluster.") else f"pretrain: {error}") from None

    def head_start(self, inputs: Inputs, identity: dict[str, Any], folder: str) -> str | None:
        course = self._course(inputs)
        return Lineage.of(identity, course.schedule, course.phases).parent(folder)

    def run(self, job: Job) -> Output:
        settings, course = self.recipe.pretrain, self._course(job.inputs)
        Lineage.of(job.identity, course.schedule, course.phases).record(job.folder)
        return job.train(
            "pfm_core.training.pretraining:pretrain",
            usual_workers=None,
            start=self.pinned[0] if settings.origin else job.inputs["tokenizer"].path,
            architecture=None if settings.origin else course.architecture,
            store=job.store,
            shards=job.inputs["shard"].path,
            phases=course.phases,
            context=course.context,
            seed=self.recipe.seed,
            schedule=course.schedule,
            placement=settings,
            parent=None if job.forced else self.head_start(job.inputs, job.identity, job.folder),
        )

    def tidy(self, job: Job) -> None:
        history.prune(job.folder, 0, self._course(job.inputs).schedule.stable_until)

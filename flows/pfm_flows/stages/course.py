"""A pretraining, with all that the recipe left open settled."""

from dataclasses import dataclass, replace

from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.objectives.settings import Objective
from pfm_core.training import defaults
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Pretrain
from pfm_flows.stages.continuation import Continuation, stream_name


@dataclass(frozen=True)
class Course:
    architecture: Architecture
    objective: Objective
    context: int  # the tokens of text in a sequence
    schedule: Schedule
    phases: dict[int, defaults.BySource]  # by the sequence from which they hold
    sizes: dict[str, int]  # of the streams that the phases name, in tokens
    seed: int
    continuation: Continuation | None = None

    @staticmethod
    def first(
        architecture: Architecture, settings: Pretrain, sizes: dict[str, int], weights: defaults.BySource, seed: int
    ) -> "Course":
        objective = defaults.objective_of(settings, architecture)
        architecture, context = objective.adapt(architecture), defaults.training_context(settings, architecture)
        schedule, phases = defaults.pretraining_schedule(settings, architecture, sizes, weights)
        return Course(architecture, objective, context, schedule, phases, sizes, seed)

    @staticmethod
    def counting(
        architecture: Architecture, settings: Pretrain, sizes: dict[str, int], weights: defaults.BySource, seed: int
    ) -> "Course":
        schedule, phases = defaults.counting_schedule(settings, architecture, sizes, weights)
        objective = defaults.objective_of(settings, architecture)
        if objective.x_max and not settings.objective.x_max and sum(sizes.values()) < 1e9:
            objective = objective.model_copy(update={"x_max": 10})  # the paper's is for billions of tokens
        return Course(architecture, objective, defaults.COUNTING_CONTEXT, schedule, phases, sizes, seed)

    @staticmethod
    def continuing(found: Continuation, settings: Pretrain, weights: defaults.BySource, seed: int) -> "Course":
        architecture = origin.read_architecture(found.base.path)
        schedule, by_age = defaults.continuation_schedule(settings, architecture, found.sizes, weights)
        streams = {stream_name(source, new=not age): (source, age) for source in found.sizes for age in (0, 1)}
        sizes = {name: size for name, (source, age) in streams.items() if (size := found.sizes[source][age])}
        mixture = {name: by_age[source][age] for name, (source, age) in streams.items() if name in sizes}
        seed += len(found.lineage.legs)  # or the same old documents would be replayed each time
        objective, context = (
            defaults.objective_of(settings, architecture),
            defaults.training_context(settings, architecture),
        )
        return Course(objective.adapt(architecture), objective, context, schedule, {0: mixture}, sizes, seed, found)

    @property
    def phases_by_token(self) -> dict[str, defaults.BySource]:
        return {f"from token {place * self.context}": each for place, each in self.phases.items()}

    @property
    def tokens(self) -> int:
        return self.schedule.steps * self.schedule.batch_size * self.context

    @property
    def flops(self) -> int:
        return self.tokens * replace(self.architecture, context=self.context).training_flops_per_token

    @property
    def epochs(self) -> dict[str, float]:
        if self.objective.method.reads_once:
            return {source: 1 for source, size in self.sizes.items() if size}
        by_token = {place * self.context: each for place, each in self.phases.items()}
        epochs = defaults.epochs_per_source(self.tokens, self.sizes, by_token)
        return {source: float(f"{passes:.3g}") for source, passes in epochs.items()}

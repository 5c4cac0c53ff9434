"""The `reward` of a finetune or an evaluation: a model of the recipe, one from outside, or the user's function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from pfm_core import storage
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.plugins import load_function
from pfm_core.tasks.settings import TaskFile
from pfm_flows.stages import task_files
from pfm_flows.stages.job import Job
from pfm_flows.stages.stage import file_digest, stage_of_model

T = TypeVar("T", bound=TaskFile)


@dataclass(frozen=True)
class Judge(Generic[T]):
    stage: str
    settings: T

    @property
    def needs(self) -> tuple[str, ...]:
        name = self.settings.reward
        return (stage_of_model(name),) if name and "/" not in name else ()

    def digests(self) -> dict[str, str]:
        if function := self.settings.reward_function:
            return file_digest(f"{self.stage}.reward", function[0])
        if not self.settings.reward or self.needs:
            return {}
        with task_files.blamed(f"{self.stage}.reward"):
            return {"the reward model": origin.pin(self.settings.reward, origin.MODEL)[1]}

    def check(self, sketch_of: Callable[[str], Architecture]) -> None:
        from pfm_core.tasks.evaluation import check_judge

        with task_files.blamed(self.stage):
            if function := self.settings.reward_function:
                load_function(storage.read(function[0]), *function, "reward")
            elif name := self.settings.reward:
                check_judge(sketch_of(name) if self.needs else origin.read_architecture(name))

    def for_workers(self, job: Job) -> T:
        """The settings, with a `reward` that they can reach."""
        reward = self.settings.reward
        if function := self.settings.reward_function:
            reward = f"{job.sharing.location(function[0])}:{function[1]}"
        elif self.needs:
            reward = job.inputs[self.needs[0]].path
        elif reward:
            reward = job.sharing.location(origin.pin(reward, origin.MODEL)[0])
        return self.settings.model_copy(update={"reward": reward})

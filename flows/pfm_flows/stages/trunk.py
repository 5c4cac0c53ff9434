"""Find a checkpoint of another pretraining that is also a point of this one, as after raising `tokens`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from pfm_core import storage
from pfm_core.training import history
from pfm_core.training.schedule import Schedule


@dataclass(frozen=True)
class Trunk:
    digest: str  # of everything that decides the steps before the decay, but for the mixture
    mixtures: list[list[Any]]  # the steps done before each phase, and its weights
    stable_until: int

    @staticmethod
    def of(identity: Mapping[str, Any], schedule: Schedule, phases: Mapping[int, Mapping[str, float]]) -> "Trunk":
        settings = {key: value for key, value in identity["settings"].items() if key not in ("tokens", "phases")}
        mixtures = [[place // schedule.batch_size, dict(weights)] for place, weights in phases.items()]
        return Trunk(storage.digest({**identity, "settings": settings}), mixtures, schedule.stable_until)

    def record(self, folder: str) -> None:
        storage.write_json(f"{folder}/trunk.json", asdict(self))

    def parent(self, folder: str) -> str | None:
        """The latest such checkpoint in the attempts beside `folder`."""
        stage, _, ours = folder.rpartition("/")
        found: dict[int, str] = {}
        for name in storage.names(stage):
            if name != ours and (recorded := storage.read_json(f"{stage}/{name}/trunk.json")):
                checkpoints = history.checkpoints(f"{stage}/{name}") if recorded["digest"] == self.digest else {}
                found |= {step: url for step, url in checkpoints.items() if self._shares(Trunk(**recorded), step)}
        return found[max(found)] if found else None

    def _shares(self, other: "Trunk", step: int) -> bool:
        ours, theirs = ([phase for phase in each.mixtures if phase[0] < step] for each in (self, other))
        return ours == theirs and step <= min(self.stable_until, other.stable_until)

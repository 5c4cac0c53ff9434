"""How many training workers a cluster has room for, and what each of them gets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pfm_core.errors import Mistake
from pfm_core.training.settings import Workers

_WORKERS_PER_CPU = 2  # at most, which is of use only for trying a layout


@dataclass(frozen=True)
class Resources:
    """By living node. If there are GPUs, each worker takes one. Otherwise the workers share the CPUs."""

    cpus: Mapping[str, int]
    gpus: Mapping[str, int]

    @property
    def kind(self) -> str:
        return "GPU" if self.gpus else "CPU"

    @property
    def units(self) -> int:
        return sum((self.gpus or self.cpus).values())

    def wanted(self, workers: Workers | None, usual: int | None) -> Workers:
        """What the recipe asks for, or else the `usual` number, or else one per GPU."""
        count = usual or sum(self.gpus.values()) or 1
        return workers or Workers(min=count, max=count)

    def count(self, wanted: Workers, free: float = math.inf) -> int:
        """As many workers as have a `free` GPU or CPU each. Raises a `Mistake` if the fewest could never run."""
        needed = wanted.min if self.gpus else math.ceil(wanted.min / _WORKERS_PER_CPU)
        if needed > self.units:
            raise Mistake(
                f"workers: {wanted.min} workers need {needed} {self.kind}s, and the cluster has {self.units}. "
                f"Add {needed - self.units}, or ask for fewer workers."
            )
        return max(wanted.min, int(min(wanted.max, self.units, free)))

    def on_one_node(self, workers: int) -> int:
        """About the most workers that share a machine."""
        return min(workers, max(self.gpus.values())) if self.gpus else math.ceil(workers / len(self.cpus))

    def bundle(self, workers: int) -> dict[str, float]:
        """What each worker reserves: a GPU, or the most CPUs with which all of them fit."""
        if self.gpus:
            return {"GPU": 1}
        shares = [*range(max(self.cpus.values()), 0, -1), 1 / _WORKERS_PER_CPU]
        return {"CPU": next(each for each in shares if sum(has // each for has in self.cpus.values()) >= workers)}

    def threads(self, workers: int) -> int:
        if self.gpus:
            return max(1, min(self.cpus.get(node, 0) // gpus for node, gpus in self.gpus.items()))
        return max(1, int(self.bundle(workers)["CPU"]))

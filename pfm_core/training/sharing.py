"""Work on examples that the ranks share, outside the steps."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch.distributed as dist
from pydantic_core import to_json

from pfm_core import storage
from pfm_core.tasks.examples import Examples
from pfm_core.training import ranks
from pfm_core.training.pulse import Pulse

T = TypeVar("T")
_AT_A_TIME = 1024  # examples on each rank


def shared_out(function: Callable[[Examples], Sequence[T]], examples: Examples, pulse: Pulse) -> list[T]:
    """Each rank takes some of the examples, and all get the results."""
    rank, world, results = dist.get_rank(), dist.get_world_size(), list[T]()
    for start in range(0, len(examples), _AT_A_TIME * world):
        block = range(len(examples))[start : start + _AT_A_TIME * world]
        parts = ranks.from_each(function(examples.take(block[rank::world])) if block[rank::world] else [])
        results += [parts[place % world][place // world] for place in range(len(block))]
        pulse.beat()
    return results


def once(url: str, make: Callable[[], Any]) -> Any:
    """What all ranks `make` is stored as JSON, so that a run that resumes has the same without the work."""
    folder, _, name = url.rpartition("/")
    if not ranks.from_first(lambda: name in storage.names(folder)):
        made = make()
        ranks.from_first(lambda: storage.write(url, to_json(made, fallback=np.ndarray.tolist)))
    return storage.read_json(url)

"""What a run's folder holds so far. `checkpoints/step-N-of-W` counts once it has a file from all W ranks."""

import json
import re
from typing import Any

from pfm_core import storage


def logged_steps(folder: str) -> list[dict[str, Any]]:
    """The records in `metrics.jsonl`, whose last line may be torn."""
    try:
        return [json.loads(line) for line in storage.read(f"{folder}/metrics.jsonl").split(b"\n")[:-1]]
    except FileNotFoundError:
        return []


def checkpoint_file(folder: str, step: int, rank: int, world: int) -> str:
    return f"{folder}/checkpoints/step-{step:09}-of-{world}/rank-{rank:04}.safetensors"


def step_of(checkpoint: str) -> int:
    return int(checkpoint.rsplit("-", 3)[1])


def _begun(folder: str) -> list[tuple[int, int, str]]:
    matches = (re.fullmatch(r"step-(\d+)-of-(\d+)", name) for name in storage.names(f"{folder}/checkpoints"))
    return [(int(match[1]), int(match[2]), f"{folder}/checkpoints/{match[0]}") for match in matches if match]


def checkpoints(folder: str) -> dict[int, str]:
    """The complete ones by step, oldest first."""
    return {step: url for step, world, url in _begun(folder) if len(storage.names(url)) == world}


def prune(folder: str, last: int, stable_until: int) -> None:
    """Keep the `last` complete checkpoints, any being written, and the last one up to `stable_until`."""
    complete = list(checkpoints(folder))
    stable = [step for step in complete if step <= stable_until]
    kept = {*complete[::-1][:last], *stable[-1:]}
    for step, _, url in _begun(folder):
        if step not in kept and (not last or step < max(complete, default=0)):
            storage.remove(url)


def remove_after(folder: str, last: int) -> None:
    for step, _, url in _begun(folder):
        if step > last:
            storage.remove(url)

"""Stand-ins for a training function, each with a fault for the supervisor to deal with."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist


def hang_once(*, folder, pulse, **_):
    first_attempt = not Path(folder, "hung").exists()
    for step in range(1, 10):
        pulse.latest, pulse.steady = {"step": step, "loss": 1.0, "tokens": 1, "seconds": 1}, True
        if first_attempt and step == 5 and dist.get_rank() == 1:
            Path(folder, "hung").write_text(str(os.getpid()))
            time.sleep(600)
        pulse.beat()
        dist.barrier()
    return {}, {}


def fit_only_two(*, placement, pulse, **_):
    pulse.micro_batch = placement.micro_batch or 9
    if pulse.micro_batch > 2:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return {}, {"micro_batch": pulse.micro_batch}


def crash_on_rank_1(**_):
    if dist.get_rank() == 1:
        raise OSError("No space left on device")
    dist.barrier()

"""Launch `ranks.py` as a process group, and read what it leaves."""

import json
import os
import shutil
import subprocess
import sys
import uuid

import torch
from safetensors.torch import load_file

from core import ranks
from samples import read_jsonl


def launch(root, world, scenarios, **environment):
    scenarios = {str(root / name): {"checkpoint_every": 2, **scenario} for name, scenario in scenarios.items()}
    command = [sys.executable, "-P", ranks.__file__, f"file://{root}/{uuid.uuid4().hex}", json.dumps(scenarios)]
    shared = os.environ | {"WORLD_SIZE": str(world), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **environment}
    processes = [subprocess.Popen(command, env=shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(world)]
    try:
        assert [process.wait(400) for process in processes] == [0] * world
    finally:
        for process in processes:
            process.kill()


def cut_off(source, copy):
    """A finished run still has its last checkpoints, so a copy of it is a run that was interrupted."""
    return shutil.copytree(source, copy, ignore=shutil.ignore_patterns("model.*", "stats-*"))


def stats(folder, rank=0):
    return json.loads((folder / f"stats-{rank}.json").read_text())


def losses(folder):
    return {line["step"]: line["loss"] for line in read_jsonl(folder / "metrics.jsonl")}


def gradients_of(folder, expected):
    """The first step's, put together from the ranks' slices."""
    found = {name: torch.full((gradient.numel(),), torch.nan) for name, gradient in expected.items()}
    for file in folder.glob("gradients-*"):
        for key, values in load_file(file).items():
            name, start = key.removeprefix("model.").split(":")
            found[name][int(start) :][: len(values)] = values
    return {name: values.view_as(expected[name]) for name, values in found.items()}

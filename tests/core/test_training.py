"""The trainer under DeepSpeed, in plain process groups, against a loop without it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pfm_core
from core import ranks
from pfm_core.models.settings import Shape
from pfm_core.training.schedule import epochs_per_source, pretraining_schedule
from pfm_core.training.settings import Pretrain
from samples import read_jsonl

STAGES = range(4)


def launch(root, world, scenarios):
    scenarios = {str(root / name): {"checkpoint_every": 2, **placement} for name, placement in scenarios.items()}
    command = [sys.executable, "-P", ranks.__file__, f"file://{root}/meeting-{world}", json.dumps(scenarios)]
    shared = os.environ | {"WORLD_SIZE": str(world), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    shared |= {"PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    processes = [subprocess.Popen(command, env=shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(world)]
    try:
        assert [process.wait(300) for process in processes] == [0] * world
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Finished runs keep the checkpoints of steps 4 and 6, so a copy of one is a run that was cut off."""
    root = tmp_path_factory.mktemp("runs")

    def cut_off(source, name):
        shutil.copytree(root / source, root / name, ignore=shutil.ignore_patterns("model.*", "stats.json"))

    launch(root, 2, {f"2-{zero}": {"zero": zero, "micro_batch": 1 + zero % 2} for zero in STAGES})
    for zero in STAGES:
        cut_off(f"2-{(zero + 1) % 4}", f"3-{zero}")
    launch(root, 3, {f"3-{zero}": {"zero": zero} for zero in STAGES})
    cut_off("2-2", "torn")
    (root / "torn/checkpoints/step-000000006-of-2/rank-0001.safetensors").unlink()
    with (root / "torn/metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "tok')
    alone = {f"1-{zero}": {"zero": zero, "micro_batch": 5 - zero} for zero in STAGES}
    launch(root, 1, alone | {"torn": {}, "bf16": {"precision": "bf16"}})
    for name in ("1-2", "bf16"):
        cut_off(name, f"again-{name}")
    (root / "meeting-1").unlink(missing_ok=True)
    launch(root, 1, {"again-1-2": alone["1-2"], "again-bf16": {"precision": "bf16"}})
    return root


@pytest.fixture(scope="module")
def reference():
    return ranks.reference()


def losses(folder):
    return [line["loss"] for line in read_jsonl(folder / "metrics.jsonl")]


@pytest.mark.parametrize("name", [*(f"{world}-{zero}" for world in (1, 2, 3) for zero in STAGES), "torn"])
def test_any_layout_gives_the_reference_losses_and_weights(runs, reference, name):
    """The runs on three ranks, and the torn one, resume from another world size and ZeRO stage."""
    assert losses(runs / name) == pytest.approx(reference[0], abs=1e-5)
    torch.testing.assert_close(pfm_core.load(runs / name).state_dict(), reference[1], atol=2e-4, rtol=0)
    resumed = json.loads((runs / name / "stats.json").read_text())["resumed_from_step"]
    assert resumed == {"3": 6, "t": 4}.get(name[0], 0)


@pytest.mark.parametrize("name", ["1-2", "bf16"])
def test_resume_in_the_same_layout_is_exact(runs, name):
    again = runs / f"again-{name}"
    assert json.loads((again / "stats.json").read_text())["resumed_from_step"] == 6
    assert losses(again) == losses(runs / name)
    assert (again / "model.safetensors").read_bytes() == (runs / name / "model.safetensors").read_bytes()


def test_bf16_follows_the_reference(runs, reference):
    assert losses(runs / "bf16") == pytest.approx(reference[0], abs=0.05)


def test_old_checkpoints_are_pruned(runs):
    assert sorted(os.listdir(runs / "1-0/checkpoints")) == ["step-000000004-of-1", "step-000000006-of-1"]


def test_a_default_budget_repeats_no_source_more_than_four_times():
    sizes, weights = {"large": 900_000, "small": 100_000}, {"large": 1, "small": 3}
    architecture = Shape().architecture("5m", 8192)
    schedule = pretraining_schedule(Pretrain(), architecture, sizes, weights)
    epochs = epochs_per_source(schedule.steps * schedule.batch_size * architecture.context, sizes, weights)
    assert 3.9 < epochs["small"] <= 4
    assert epochs["large"] == pytest.approx(epochs["small"] / 3)

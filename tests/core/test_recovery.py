"""Bad steps, spikes, signals and damaged checkpoints, on two ranks of which one has the fault."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

import pfm_core
from core.groups import cut_off, launch, losses, stats
from core.reference import reference
from samples import read_jsonl

LONG = {"steps": 48}  # in which 6 bad steps in a row are a spike
SKIPPING = {
    **{f"zero{zero}": {"zero": zero} for zero in range(4)},
    "offload": {"zero": 2, "offload": True},
    "accumulating": {"zero": 2, "micro_batch": 1},
}
NEWEST = "checkpoints/step-000000006-of-2/rank-0001.safetensors"
DAMAGES = {
    "flipped": lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "short": lambda content: content[:-100],
    "empty": lambda content: b"",
    "header": lambda content: content.replace(b'updates\\": 6', b'updates\\": 7'),
    "noise": lambda content: bytes(reversed(content)),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("recovery")
    faults = {"schedule": LONG, "faults": {3: "nan", 30: "huge"}, "checkpoint_every": 100}
    spike = {"schedule": LONG, "faults": dict.fromkeys(range(30, 36), "high"), "checkpoint_every": 10}
    scenarios = {name: layout | faults for name, layout in SKIPPING.items()}
    scenarios |= {"bf16": faults | {"precision": "bf16", "micro_batch": 1}}
    scenarios |= {
        "spike": spike,
        "spike-zero3": spike | {"zero": 3},
        "spike-unsaved": spike | {"checkpoint_every": 100},
    }
    scenarios |= {"diverging": {"schedule": {"steps": 80}, "faults": dict.fromkeys(range(30, 80), "nan")}}
    scenarios |= {
        "signalled": {"faults": {1: "sigterm"}, "checkpoint_every": "1h"},
        "whole": {},
        "many": {"schedule": LONG},
    }
    launch(root, 2, scenarios)

    for name, damage in DAMAGES.items():
        file = cut_off(root / "whole", root / name) / NEWEST
        file.write_bytes(damage(file.read_bytes()))
    (cut_off(root / "whole", root / "torn") / NEWEST).unlink()
    with (root / "torn/metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "tok')
    for file in cut_off(root / "whole", root / "ruined").glob("checkpoints/*/rank-0000*"):
        file.write_bytes(b"")
    cut_off(root / "signalled", root / "after-signal")
    cut_off(root / "spike", root / "after-spike")
    launch(root, 2, {name: {} for name in (*DAMAGES, "torn", "ruined", "after-signal")} | {"after-spike": spike})
    return root


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", SKIPPING)
def test_a_step_that_is_not_finite_or_an_outlier_changes_nothing_on_any_rank(runs, name):
    log = read_jsonl(runs / name / "metrics.jsonl")
    assert [line["step"] for line in log if line.get("skipped")] == [3, 30]
    assert log[2]["loss"] is None
    assert [stats(runs / name, rank)["skipped_steps"] for rank in (0, 1)] == [2, 2]
    expected = reference(steps=48, left_out=(3, 30))[2]
    torch.testing.assert_close(pfm_core.load(runs / name).state_dict(), expected, atol=2e-4, rtol=0)


def test_bf16_skips_the_same_steps(runs):
    assert [line["step"] for line in read_jsonl(runs / "bf16/metrics.jsonl") if line.get("skipped")] == [3, 30]
    assert losses(runs / "bf16")[48] == pytest.approx(losses(runs / "zero0")[48], abs=0.05)


@pytest.mark.parametrize("name", ["spike", "spike-zero3", "spike-unsaved", "after-spike"])
def test_a_lasting_spike_is_rolled_back_and_its_batches_are_left_out(runs, name):
    [spike] = json.loads((runs / name / "rollbacks.json").read_text())
    assert (spike["first"], spike["last"]) == (27, 35)
    assert stats(runs / name)["rollbacks"] == [spike]
    expected, _, final = reference(steps=48, left_out=tuple(range(27, 36)))
    assert losses(runs / name) == pytest.approx(expected, abs=1e-4)
    torch.testing.assert_close(pfm_core.load(runs / name).state_dict(), final, atol=2e-4, rtol=0)


def test_repeated_divergence_stops_with_the_reason_and_keeps_the_checkpoints(runs):
    for rank in (0, 1):
        assert stats(runs / "diverging", rank)["error"].startswith("Failure: Training keeps diverging: the loss went")
    assert os.listdir(runs / "diverging/checkpoints")


def test_sigterm_to_one_rank_saves_on_all_and_the_run_goes_on_exactly(runs):
    assert [stats(runs / "signalled", rank) for rank in (0, 1)] == [{"error": "Stopped: "}] * 2
    assert stats(runs / "after-signal")["resumed_from_step"] == max(losses(runs / "signalled")) == 3
    assert weights(runs / "after-signal") == weights(runs / "whole")


@pytest.mark.parametrize("name", [*DAMAGES, "torn"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(runs, name):
    found = stats(runs / name)
    assert found["resumed_from_step"] == 4
    assert len(found["warnings"]) == (name != "torn")
    assert losses(runs / name) == losses(runs / "whole")
    assert weights(runs / name) == weights(runs / "whole")


def test_if_every_checkpoint_is_damaged_none_is_removed(runs):
    assert "No checkpoint is sound" in stats(runs / "ruined")["error"]
    assert sorted(os.listdir(runs / "ruined/checkpoints")) == sorted(os.listdir(runs / "whole/checkpoints"))


def test_checkpoints_are_safetensors_and_pruned_to_the_last_few_and_the_one_before_the_decay(runs):
    assert len(load_file(runs / "whole" / NEWEST)) > 5
    steps = sorted(int(name.split("-")[1]) for name in os.listdir(runs / "many/checkpoints"))
    assert steps[0] == 28
    assert steps[1:] in ([42, 44, 46], [40, 42, 44, 46])  # rank 0 may prune before the last one is complete

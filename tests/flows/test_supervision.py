"""Workers on Ray that die, freeze, hang or are told to end, and a budget that is raised."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import pfm_flows
from pfm_core.errors import Failure, Mistake
from pfm_core.training.pulse import Pulse
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement, Workers
from pfm_flows.engines.cluster import Cluster
from pfm_flows.engines.resources import Resources
from pfm_flows.engines.stalls import StallWatch
from pfm_flows.terminal import Terminal
from samples import TINY_MODEL, logged_steps, pfm, read_jsonl, stories, wait_for, write_jsonl, write_recipe


@pytest.fixture(scope="module")
def undisturbed(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("supervision")
    write_jsonl(folder / "a.jsonl", stories(300))
    write_jsonl(folder / "b.jsonl", stories(100, seed=1))
    pretrain = {"model": TINY_MODEL, "tokens": 400 * 256, "batch_tokens": 256, "checkpoint_every": 20}
    pretrain |= {"stall_after": "8s", "phases": [{"after": 50 * 256, "weights": {"b": 3}}]}
    recipe = write_recipe(
        folder, sources={"a": "a.jsonl", "b": "b.jsonl"}, tokenizer={"vocab_size": 350}, pretrain=pretrain
    )
    return recipe, pfm_flows.run(recipe)["stages"]["pretrain"]


@pytest.fixture
def recipe(undisturbed, tmp_path):
    """With everything cached but the pretraining."""
    ignore = shutil.ignore_patterns("pretrain")
    return shutil.copytree(undisturbed[0].parent, tmp_path / "copy", ignore=ignore) / "recipe.yaml"


def course(stage):
    return [(line["step"], line["loss"]) for line in read_jsonl(f"{stage['path']}/metrics.jsonl")]


def workers():
    ours = psutil.Process().children(recursive=True)
    return [each for each in ours if each.is_running() and each.name().startswith("ray::Worker")]


@pytest.mark.slow
def test_raising_tokens_goes_on_from_before_the_decay_and_gives_the_same_run(undisturbed, recipe):
    short = pfm_flows.run(recipe, overrides={"pretrain.tokens": 200 * 256})["stages"]["pretrain"]
    assert os.listdir(f"{short['path']}/checkpoints") == ["step-000000100-of-1"]
    reason = pfm_flows.plan(recipe)["stages"]["pretrain"]["reason"]
    assert reason == "tokens changed from 51200 to 102400; goes on from step 100 of an earlier run"
    for other in ("seed=1", "pretrain.schedule=cosine", "pretrain.phases=[]", "pretrain.tokens=30k"):
        assert "goes on" not in pfm_flows.plan(recipe, overrides=[other])["stages"]["pretrain"]["reason"]

    long = pfm_flows.run(recipe)["stages"]["pretrain"]
    assert long["stats"]["resumed_from_step"] == 100
    assert course(long) == course(undisturbed[1])
    assert (
        Path(long["path"], "model.safetensors").read_bytes()
        == Path(undisturbed[1]["path"], "model.safetensors").read_bytes()
    )


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_run_outlives_a_killed_a_terminated_and_a_frozen_worker(undisturbed, recipe):
    def disturb():
        for step, fault in ((70, signal.SIGKILL), (170, signal.SIGTERM), (270, signal.SIGSTOP)):
            wait_for(lambda step=step: logged_steps(recipe) > step)
            (victim := workers()[-1]).send_signal(fault)
        return victim

    with ThreadPoolExecutor() as thread:
        disturbing = thread.submit(disturb)
        result = pfm_flows.run(recipe, overrides={"pretrain.workers": 2})
    stage = result["stages"]["pretrain"]
    assert stage["stats"]["restarts"] == 3
    assert [loss for _, loss in course(stage)][:60] == pytest.approx(
        [loss for _, loss in course(undisturbed[1])][:60], abs=1e-3
    )
    assert [step for step, _ in course(stage)] == list(range(1, 401))
    assert stage["stats"]["loss"] == pytest.approx(undisturbed[1]["stats"]["loss"], abs=0.02)
    assert f"(process {disturbing.result().pid} on {os.uname().nodename}) stalled" in Path(result["log"]).read_text()
    wait_for(lambda: not workers(), 20)


def test_plan_gives_costs_and_refuses_what_cannot_be_met(recipe):
    shown = pfm_flows.plan(recipe)["stages"]["pretrain"]["settings"]
    assert shown["flops"] > 5 * shown["tokens"] * (shown["parameters"] - 384 * TINY_MODEL["width"])
    assert shown["bytes_per_worker"] > 16 * shown["parameters"]
    assert re.search(
        r"memory: about .* MB for each worker, time: about \d+ s", " ".join(pfm("plan", recipe).stdout.split())
    )
    with pytest.raises(Mistake, match=r"1000 workers need 500 CPUs, and the cluster has \d+\. Add"):
        pfm_flows.run(recipe, overrides={"pretrain.workers": {"min": 1000, "max": 2000}})
    with pytest.raises(Mistake, match="does not fit"):
        pfm_flows.plan(recipe, overrides={"pretrain.model": {"width": 16384, "layers": 200, "context": 64}})
    with pytest.raises(Mistake, match="there is no source 'c'"):
        pfm_flows.plan(recipe, overrides={"pretrain.phases": [{"after": "50%", "weights": {"c": 1}}]})


@pytest.mark.slow
def test_a_run_that_keeps_diverging_stops_with_the_reason(recipe):
    with pytest.raises(Failure, match=r"keeps diverging.*Lower the learning_rate"):
        pfm_flows.run(recipe, overrides={"pretrain.learning_rate": 1000})


@pytest.mark.slow
@pytest.mark.lengthy
def test_an_elastic_run_takes_in_a_new_node_and_outlives_its_loss(recipe, isolate):
    script = [sys.executable, "-P", Path(__file__).with_name("elastic.py"), recipe]
    command = [*isolate, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    assert "there is room for 2 now" in done.stderr
    stage = json.loads(done.stdout)
    assert (stage["stats"]["restarts"], stage["stats"]["workers"]) == (2, 1)
    assert [step for step, _ in course(stage)] == list(range(1, 3001))


@pytest.fixture
def supervised(engines, tmp_path):
    def run(function, events=[], **placement):  # noqa: B006
        from pfm_flows.engines.supervisor import supervise

        schedule = Schedule(9, 1, "muon", 1, 0, 0, None)
        arguments = {"placement": Placement(**placement), "schedule": schedule, "folder": tmp_path}
        with Cluster("local") as cluster, Terminal(tmp_path / "log") as terminal:
            terminal.begin("pretrain")
            terminal.on_warning = lambda text, event: events.append(event)
            return supervise(cluster, f"faults:{function}", arguments, None, terminal)[1]

    return run


@pytest.mark.slow
def test_a_rank_that_hangs_is_named_with_where_it_stands(supervised, tmp_path):
    events = []
    assert supervised("hang_once", events, workers=2, stall_after="3s") == {"restarts": 1}
    assert events == ["stalled"]
    log = (tmp_path / "log").read_text()
    assert f"checkpoint: rank 1 (process {(tmp_path / 'hung').read_text()} on {os.uname().nodename}) stalled." in log
    assert "time.sleep(600)" in log


@pytest.mark.slow
def test_the_micro_batch_is_halved_until_it_fits(supervised):
    assert supervised("fit_only_two") == {"micro_batch": 2, "restarts": 2}


@pytest.mark.slow
def test_a_fault_that_stays_ends_the_run_with_its_cause(supervised):
    with pytest.raises(Failure, match=r"failed 3 times.*rank 1 .* failed with OSError: No space left"):
        supervised("crash_on_rank_1", workers=2)


def test_workers_share_out_uneven_nodes():
    cpus = Resources({"a": 8, "b": 3}, {})
    assert [cpus.bundle(count)["CPU"] for count in (1, 2, 3, 11, 12)] == [8, 4, 3, 1, 0.5]
    assert [cpus.count(Workers(min=2, max=20), free) for free in (0, 5, 100)] == [2, 5, 11]
    gpus = Resources({"head": 4, "a": 32}, {"a": 4})
    assert (gpus.count(gpus.wanted(None, None)), gpus.bundle(4), gpus.threads(4)) == (4, {"GPU": 1}, 8)
    with pytest.raises(Mistake, match=r"6 workers need 6 GPUs, and the cluster has 4\. Add 2"):
        gpus.count(Workers(min=6, max=6))


def test_the_rank_that_the_others_wait_for_is_named():
    watch = StallWatch(3, limit=60)
    assert not watch.stalled([Pulse(1), Pulse(1), Pulse(1)], [], 1)
    assert not watch.stalled([Pulse(1), Pulse(1), Pulse(1)], [], 1000), "starting takes its time"
    assert not watch.stalled([Pulse(8, True), Pulse(7, True), Pulse(8, True)], [], 1)
    assert not watch.stalled([Pulse(8, True), Pulse(7, True), Pulse(8, True)], [], 59)
    assert watch.stalled([Pulse(8, True), Pulse(7, True), Pulse(8, True)], [], 2) == [1]

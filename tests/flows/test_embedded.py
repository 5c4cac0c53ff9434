"""Whole `pfm run` commands, each with a Ray and a Prefect server of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pfm_core.training import history
from samples import TINY_MODEL, logged_steps, pfm, read_jsonl, states, stories, wait_for, write_jsonl, write_recipe

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", stories(300))
    pretrain = {"model": TINY_MODEL, "tokens": "200k", "batch_tokens": 256, "checkpoint_every": 20, "workers": 2}
    return write_recipe(tmp_path, sources={"web": "data"}, tokenizer={"vocab_size": 350}, pretrain=pretrain)


def survivors(environment):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("RUN") == environment["RUN"]:
                found.append(process.cmdline())
    return found


def start(recipe, environment, *arguments):
    command = [sys.executable, "-m", "pfm_flows", "run", recipe, "--json", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, start_new_session=True, **pipes)


def saved_steps(recipe):
    [folder] = recipe.parent.glob("workspace/pretrain/*")
    return max(history.checkpoints(str(folder)))


@pytest.mark.lengthy
def test_an_interrupted_run_leaves_no_process_and_finishes_as_if_undisturbed(recipe, environment):
    run = start(recipe, environment)
    wait_for(lambda: logged_steps(recipe) > 50)
    os.killpg(run.pid, signal.SIGINT)  # as a terminal does
    assert "Traceback" not in run.communicate(timeout=60)[1]
    assert run.returncode == 130
    assert survivors(environment) == []

    assert saved_steps(recipe) == logged_steps(recipe)

    run = start(recipe, environment)
    wait_for(lambda: logged_steps(recipe) > 130)
    for process in [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]:
        with suppress(psutil.Error):
            process.terminate()  # as a scheduler does
    assert "Traceback" not in run.communicate(timeout=90)[1]
    assert saved_steps(recipe) == logged_steps(recipe) < 300
    wait_for(lambda: not survivors(environment), seconds=10)

    write_jsonl(recipe.parent / "data/late.jsonl", stories(50, seed=9))
    run = start(recipe, environment)
    wait_for(lambda: logged_steps(recipe) > 400)
    run.kill()
    run.communicate()
    wait_for(lambda: not survivors(environment), seconds=10)

    resumed = json.loads(pfm("run", recipe, "--json", env=environment).stdout)["stages"]
    assert resumed["ingest"]["stats"]["documents_out"] == 300
    assert resumed["pretrain"]["stats"]["resumed_from_step"] >= 360
    assert states(json.loads(pfm("plan", recipe, "--json", env=environment).stdout))["ingest"] == "pending"

    (recipe.parent / "data/late.jsonl").unlink()
    whole = json.loads(pfm("run", recipe, "--json", "--only", "pretrain", env=environment).stdout)["stages"]
    assert whole["pretrain"]["stats"]["resumed_from_step"] == 0
    logs = [read_jsonl(f"{stages['pretrain']['path']}/metrics.jsonl") for stages in (resumed, whole)]
    assert [(line["step"], line["loss"]) for line in logs[0]] == [(line["step"], line["loss"]) for line in logs[1]]


@pytest.mark.lengthy
def test_the_corpus_is_the_same_for_any_workers_and_after_a_kill_in_each_stage(tmp_path, environment):
    for number in range(6):
        write_jsonl(tmp_path / f"data/{number}.jsonl", stories(5000, seed=number // 2) + stories(100, seed=number))
    sections = {"filter": {"rules": ["gopher_repetition"], "pii": "redact"}, "dedup": {"lines": True}}
    recipe = write_recipe(tmp_path, sources={"web": "data"}, **sections)
    three, one = (environment | {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": cpus})} for cpus in (3, 1))
    for kind in ("documents", "signals", "signatures", "shards"):
        run = start(recipe, three, "--until", "shard")
        wait_for((tmp_path / "workspace/pieces" / kind).exists)
        run.kill()
        run.communicate()
        assert run.returncode == -signal.SIGKILL

    digests = []
    for workers, workspace in ((three, "workspace"), (one, "undisturbed")):
        done = pfm("run", recipe, "--json", "--until", "shard", "--set", f"workspace={workspace}", env=workers)
        paths = [stage["path"] for stage in json.loads(done.stdout)["stages"].values() if stage["stats"]]
        digests.append([json.loads(Path(path, "manifest.json").read_text())["digest"] for path in paths])
    assert len(digests[0]) == 5
    assert digests[0] == digests[1]


@pytest.mark.lengthy
def test_two_runs_at_once_share_the_work(recipe, environment):
    runs = [start(recipe, environment, "--until", "shard") for _ in range(2)]
    results = [states(json.loads(run.communicate(timeout=240)[0])) for run in runs]
    for stage in ("ingest", "filter", "dedup", "tokenizer", "shard"):
        assert sorted(result[stage] for result in results) == ["cached", "ran"]


def test_a_mistake_in_a_stage_is_one_message(recipe, environment):
    done = pfm("run", recipe, "--json", "--set", "sources.web.text_field=body", env=environment)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "fields found: text" in done.stderr
    assert states(json.loads(done.stdout))["ingest"] == "failed"


def test_the_engines_stay_on_this_machine(recipe, environment, isolate, tmp_path):
    watch = [sys.executable, "-P", Path(__file__).with_name("recorder.py"), tmp_path / "seen.json"]
    command = [*isolate, *watch, sys.executable, "-m", "pfm_flows", "run", recipe, "--set", "pretrain.tokens=10k"]
    assert subprocess.run(command, env=environment, timeout=400).returncode == 0

    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["control"] == {"requests": 1, "unrouted": True}, "the recorder must notice what does go out"
    assert (seen["requests"], seen["unrouted"]) == ([], 0)
    assert len(seen["listening"]) > 3
    assert {address for address, _ in seen["listening"]} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert os.listdir(environment["HOME"]) == [".cache"]


def test_the_demo(tmp_path, environment):
    assert pfm("init", cwd=tmp_path).returncode == 0
    done = pfm("run", "--json", cwd=tmp_path, env=environment)
    stages = json.loads(done.stdout)["stages"]
    scores = stages["evaluate.package"]["stats"]
    assert scores["metrics"]["accuracy"] > 2 * scores["majority_accuracy"]
    assert stages["dedup"]["stats"]["dropped"]["near_duplicate"] > 0
    for shown in ("exact duplicate", "loss", "majority class", "Sample", "pfm ui"):
        assert shown in done.stderr


@pytest.mark.lengthy
def test_the_real_corpus_makes_a_sentiment_classifier(real_data, tmp_path, environment):
    sst2, columns = real_data / "tasks/glue/SST-2", {"text": "sentence", "label": "label"}
    model = {"layers": 2, "width": 64, "heads": 2, "context": 128}
    recipe = write_recipe(
        tmp_path,
        sources={"all": str(real_data / "corpus")},
        pretrain={"model": model, "tokens": "500k", "workers": 2, "zero": 2},
        finetune={"sst2": {"task": "classify", "train": str(sst2 / "train.tsv.gz"), "columns": columns, "epochs": 1}},
        evaluate={"sst2": {"task": "classify", "data": str(sst2 / "dev.tsv.gz"), "columns": columns}},
    )
    stages = json.loads(pfm("run", recipe, "--json", env=environment).stdout)["stages"]
    assert stages["ingest"]["stats"]["documents_out"] == 30_485
    scores = stages["evaluate.sst2"]["stats"]
    assert scores["examples"] == 872
    assert scores["metrics"]["accuracy"] > scores["majority_accuracy"] + 0.1

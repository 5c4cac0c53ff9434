"""A month of operation, on the set-up in `deployment.py`. Usage: month.py FOLDER"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pfm_core
import pfm_flows
from flows.deployment import FIRST, PASSWORD, TOKEN, team
from pfm_core import storage
from pfm_core.training import history
from samples import (
    TAKEN_DOWN,
    TINY_MODEL,
    change,
    gibberish,
    pfm,
    stored_text,
    stories,
    wait_for,
    write_jsonl,
    write_recipe,
)
from services import S3_SECRET, kill_tree, web_server

WORKSPACE = "s3://pfm/workspace"
folder, began = Path(sys.argv[1]), time.monotonic()


def now(what):
    print(f"{time.monotonic() - began:4.0f} s: {what}", flush=True)


def crawl(week, texts):
    lines = (json.dumps({"id": name, "text": text}) for name, text in texts)
    storage.write(f"s3://pfm/crawl/{week}.jsonl", "\n".join(lines).encode())


def numbered(week, texts):
    return [(f"{week}-{number}", text) for number, text in enumerate(texts)]


def command(*arguments):
    done = pfm(*arguments, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def tick():
    """Let the next run of the schedule come due."""
    wanted = {"flow_runs": {"state": {"type": {"any_": ["SCHEDULED"]}}}, "sort": "EXPECTED_START_TIME_ASC"}
    wait_for(lambda: ui.call("flow_runs/filter", wanted), 90, pause=1)
    due = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2000-01-01T00:00:00Z"}}
    ui.call(
        f"flow_runs/{(run := ui.call('flow_runs/filter', wanted)[0])['id']}/set_state", {"state": due, "force": True}
    )
    return run


def ends(run, name):
    assert (state := ui.ending(run))["name"] == name, f"{state}\n{ui.log(run)}"
    return pfm_flows.status(recipe)


def unfinished(overrides=()):
    path = pfm_flows.status(recipe, overrides=overrides)["stages"]["pretrain"]["path"]
    return path and history.checkpoints(path)


def free_cpus():
    script = "import ray; ray.init('auto'); print(ray.available_resources().get('CPU'))"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()[-1]


with team(folder) as (ui, second_node, there), web_server() as (hook, heard):
    now("schedule")
    crawl(1, [*numbered(1, stories(400)), *TAKEN_DOWN.items()])
    write_jsonl(folder / "notes.jsonl", stories(40, seed=8))  # these two are on the first machine only
    write_jsonl(folder / "dev.jsonl", stories(30, seed=9))
    assert subprocess.run([*there, "test", "-e", folder / "dev.jsonl"]).returncode
    recipe = write_recipe(
        folder,
        name="news",
        workspace=WORKSPACE,
        cluster={"address": f"{FIRST}:6379"},
        sources={"web": "s3://pfm/crawl/*.jsonl", "notes": "notes.jsonl"},
        tokenizer={"vocab_size": 380},
        pretrain={"model": TINY_MODEL, "batch_tokens": 256, "workers": {"min": 1, "max": 2}, "checkpoint_every": 20},
        evaluate={"prose": {"task": "perplexity", "data": "dev.jsonl"}},
        promote="prose.perplexity <= production + 1%",
        on_new_data="continue",
        notify=hook,
    )
    assert "2 nodes" in command("doctor", recipe)["checks"][-1]["detail"]
    joining = [*there, sys.executable, "-c", f"import ray; ray.init('{FIRST}:6379')"]
    assert (
        "Authentication"
        in subprocess.run(joining, env=os.environ | {"RAY_AUTH_TOKEN": "wrong"}, capture_output=True, text=True).stderr
    )
    apart = pfm("run", recipe, "--set", "workspace=here")
    assert (apart.returncode, "cannot reach" in apart.stderr) == (2, True), apart.stderr
    assert heard.pop()["event"] == "failed"
    deployed = command("schedule", recipe, "--cron", "0 3 * * mon", "--timezone", "Europe/Paris", "--pool", "team")
    assert deployed["deployments"] == [f"news/{name}" for name in ["pipeline", *pfm_flows.status(recipe)["stages"]]]

    now("the first model")
    first = ends(tick(), "Completed")
    assert (first["production"]["version"], first["stages"]["pretrain"]["stats"]["workers"]) == (1, 2)

    now("an idle tick")
    assert ends(idle := tick(), "Cached") == first
    assert "ran" not in [task["state_name"] for task in ui.tasks(idle)]

    now("a run that is cancelled")
    longer = {"pretrain.tokens": "5M"}
    run = ui.start("news/pretrain", settings=longer)
    wait_for(lambda: unfinished(longer), pause=1)
    ui.cancel(run)
    ends(run, "Cancelled")
    wait_for(lambda: free_cpus() == "2.0", 60)

    now("a new crawl, and a node that is lost")
    crawl(2, numbered(2, stories(1500, seed=2)))
    run = tick()
    wait_for(unfinished, pause=0.5)
    kill_tree(second_node)
    second = ends(run, "Completed")
    stats = second["stages"]["pretrain"]["stats"]
    assert (stats["restarts"], stats["workers"], stats["resumed_from_step"] >= 20) == (1, 1, True), stats
    assert f"{WORKSPACE}/{stats['continued_from']}" == first["production"]["models"]["pretrain"]
    assert second["stages"]["tokenizer"]["path"] == first["stages"]["tokenizer"]["path"]
    assert second["production"]["version"] == 2
    assert "Restarting the workers" in ui.log(run)

    now("a worse candidate")
    crawl(3, numbered(3, gibberish(150)))
    assert ends(tick(), "Rejected")["production"] == second["production"]
    assert [each["event"] for each in heard] == ["rejected"]

    now("a takedown")
    change(recipe, exclude={"ids": ["private"]})
    tokenizer = pfm_core.load(second["production"]["models"]["pretrain"]).tokenizer
    purged = command("purge", recipe)
    assert purged["documents"] == sorted(TAKEN_DOWN)
    assert [each["path"] for each in purged["models"] if each["production_of"]] == [
        second["stages"]["pretrain"]["path"]
    ]
    assert command("gc", recipe, "--yes")["bytes"] > 0

    now("a rollback")
    assert command("promote", recipe, "--rollback")["production"] == first["production"]
    command("export", recipe, "production", folder / "model")
    assert (folder / "model/model.safetensors").read_bytes() == storage.read(
        f"{first['stages']['pretrain']['path']}/model.safetensors"
    )

    everything = [stored_text(WORKSPACE, tokenizer), (folder / "worker.log").read_text()]
    assert "quince" not in everything[0]
    everything += [log.read_text() for log in Path(os.environ["HOME"]).rglob("logs/*.log")]
    everything += [json.dumps([run, ui.log(run), ui.artifacts(run)]) for run in ui.runs("news")]
    assert not [secret for secret in (S3_SECRET, PASSWORD, TOKEN) for text in everything if secret in text]
    now("done")

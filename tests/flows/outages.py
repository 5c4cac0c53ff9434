"""Storage that fails during a run. Runs in new network and mount namespaces. Usage: outages.py disk|s3 FOLDER"""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pfm_flows
from flows.deployment import shell
from pfm_core.training import history
from samples import TINY_MODEL, pfm, ran, stories, wait_for, write_jsonl, write_recipe
from services import s3

folder, DATA = Path(sys.argv[2]), ["ingest", "filter", "dedup", "tokenizer", "shard"]


def start(workspace):
    write_jsonl(folder / "web.jsonl", stories(300))
    pretrain = {"model": TINY_MODEL, "tokens": 800 * 256, "batch_tokens": 256, "checkpoint_every": 100}
    recipe = write_recipe(folder, workspace=workspace, sources={"web": "web.jsonl"}, pretrain=pretrain)
    run = again(recipe)
    wait_for(
        lambda: (path := pfm_flows.status(recipe)["stages"]["pretrain"]["path"]) and history.checkpoints(path),
        pause=0.5,
    )
    return recipe, run


def again(recipe, *arguments):
    command = [sys.executable, "-m", "pfm_flows", "run", recipe, "--json", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def fails(run, *words):
    answer, message = run.communicate(timeout=240)
    assert (run.returncode, "Traceback" in message) == (1, False), message
    assert all(word in json.loads(answer)["error"] for word in words), message


def result(run):
    answer, message = run.communicate(timeout=240)
    assert run.returncode == 0, message
    return json.loads(answer)


def disk():
    shell(f"mkdir {folder}/disk && mount -t tmpfs -o size=20m small {folder}/disk")
    recipe, run = start("disk")
    with suppress(OSError), open(folder / "disk/filler", "wb", buffering=0) as filler:
        while run.poll() is None:  # also what the run frees
            with suppress(OSError):
                filler.write(bytes(1 << 16))
    fails(run, "the disk is full", "rank 0", "The last checkpoint is of step", f"To resume: pfm run {recipe}")
    fails(again(recipe), "the disk is full")
    (folder / "disk/filler").unlink()
    return [result(again(recipe))]


def object_store():
    with s3(folder / "s3", "127.0.0.1"):
        recipe, run = start("s3://pfm/workspace")
        shell("ip route add unreachable 127.0.0.1/32 table 7 && ip rule add pref 1 ipproto tcp dport 8333 table 7")
        shell("ip rule add pref 2 table local && ip rule del pref 0")
        fails(run, "is out of reach", "To resume")
        shown = pfm("status", recipe)
        assert (shown.returncode, "is out of reach" in shown.stderr, "Traceback" in shown.stderr) == (1, True, False)
        shell("ip rule del pref 1")
        return [result(each) for each in [again(recipe), again(recipe)]]  # at once, past the dead run's leases


shell("ip link set lo up")
results = {"disk": disk, "s3": object_store}[sys.argv[1]]()
assert sorted(map(ran, results)) == [[]] * (len(results) - 1) + [["pretrain"]], results
assert len({each["stages"]["pretrain"]["path"] for each in results}) == 1
assert results[0]["stages"]["pretrain"]["stats"]["resumed_from_step"] >= 100

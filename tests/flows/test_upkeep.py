"""Lineage, takedowns, `gc` and `doctor`."""

import json
import shutil
from pathlib import Path

import pytest

import pfm_core
import pfm_flows
from pfm_core.errors import Mistake
from pfm_flows.leases import give_up, recipe_lease
from pfm_flows.workspace import Workspace
from samples import TAKEN_DOWN, change, pfm, ran, read_jsonl, states, stored_text, stories, write_jsonl, write_recipe


def test_why_and_trace_agree(weekly):
    [model] = pfm_flows.why(weekly, "private")["documents"][0]["models"]
    steps = range(1, pfm_flows.status(weekly)["stages"]["pretrain"]["stats"]["steps"] + 1)
    traced = [
        step for step in steps if "private" in [each["id"] for each in pfm_flows.trace(weekly, step)["documents"]]
    ]
    assert model["steps"] == traced != []
    assert model["production_of"] == ["weekly"]
    write_jsonl(weekly.parent / "crawl/2.jsonl", stories(3))  # which nothing has read yet
    assert pfm_flows.why(weekly, "copy")["documents"][0]["models"] == []
    assert f"in steps {traced[0]}" in pfm("why", weekly, "private").stdout
    assert "private" in pfm("trace", weekly, "--step", traced[0]).stdout
    with pytest.raises(Mistake, match="the steps 1 to 94"):
        pfm_flows.trace(weekly, 95)


@pytest.mark.parametrize(
    "exclude",
    [{"ids": "ids.txt"}, {"domains": ["GONE.example"]}, {"urls": ["http://mirror.example"]}, ["gone.example"]],
)
def test_an_excluded_document_takes_its_duplicates_along(weekly, tmp_path, exclude):
    (weekly.parent / "ids.txt").write_bytes("\ufeffnear\r\n\r\n".encode())
    pfm_flows.export(weekly, "dedup", tmp_path / "before.jsonl")
    change(weekly, exclude=exclude)
    result = pfm_flows.run(weekly, until="dedup")
    assert (ran(result), result["stages"]["dedup"]["stats"]["dropped"]) == (["dedup"], {"excluded": 3})
    pfm_flows.export(weekly, "dedup", tmp_path / "after.jsonl")
    before, after = ({each["id"] for each in read_jsonl(tmp_path / f"{name}.jsonl")} for name in ("before", "after"))
    assert (before - after, after - before) == ({"private"}, set())


def test_a_purge_erases_every_stored_copy_for_good_and_names_the_models(weekly):
    write_jsonl(weekly.parent / "crawl/2.jsonl", stories(30, seed=2))
    change(weekly, finetune={"mood": {"task": "classify", "train": "train.jsonl", "epochs": 0.5}}, promote=[])
    first = pfm_flows.status(weekly)["production"]["models"]["pretrain"]
    stages = pfm_flows.run(weekly)["stages"]
    workspace, tokenizer = str(weekly.parent / "workspace"), pfm_core.load(first).tokenizer
    steps = pfm_flows.why(weekly, "private")["documents"][0]["models"]

    change(weekly, exclude={"ids": ["private"]})
    assert pfm_flows.purge(weekly, dry_run=True)["documents"] == sorted(TAKEN_DOWN)
    before = stored_text(workspace, tokenizer)
    assert before.count("quince") > 8
    purged = pfm_flows.purge(weekly)
    assert purged["models"] == steps
    assert {model["path"] for model in steps} == {first, stages["pretrain"]["path"], stages["finetune.mood"]["path"]}
    after = stored_text(workspace, tokenizer)
    assert "quince" not in after
    assert after.count(stories(1)[0]) == before.count(stories(1)[0]) > 2
    assert pfm_flows.purge(weekly)["models"] == steps, "the record of who saw them outlasts their text"

    change(weekly, exclude=[])
    with (weekly.parent / "crawl/1.jsonl").open("a") as crawl:
        crawl.write(json.dumps({"text": f"Again: {TAKEN_DOWN['private']}"}) + "\n")
    assert pfm_flows.run(weekly, until="shard")["stages"]["ingest"]["stats"]["dropped"] == {"purged": 4}
    assert "quince" not in stored_text(workspace, tokenizer)


def test_a_purge_finds_a_duplicate_that_has_lost_most_of_its_lines(engines, tmp_path, tokenizer):
    shared = "\n".join(stories(8))
    private = f"{shared}\nZebulon hides a quince in the cellar."
    texts = {"first": "\n".join([shared, *stories(8, seed=1)]), "survivor": private, "named": private}
    write_jsonl(tmp_path / "web.jsonl", [{"id": name, "text": text} for name, text in texts.items()])
    recipe = write_recipe(tmp_path, sources={"web": "web.jsonl"}, dedup={"lines": True})
    assert pfm_flows.run(recipe, until="dedup")["stages"]["dedup"]["stats"]["lines_removed"] == 8
    assert pfm_flows.purge(recipe, overrides={"exclude": ["named"]})["documents"] == ["named", "survivor"]
    assert "quince" not in stored_text(str(tmp_path / "workspace"), tokenizer)


def test_a_takedown_that_would_take_too_much_or_nothing_is_refused(weekly):
    with pytest.raises(Mistake, match="has no `exclude`"):
        pfm_flows.purge(weekly)
    with pytest.raises(Mistake, match="'example' is neither"):
        pfm_flows.purge(weekly, overrides={"exclude.domains": ["example"]})


@pytest.mark.slow
def test_gc_frees_experiments_and_keeps_what_recipes_and_aliases_need(weekly):
    workspace = weekly.parent / "workspace"
    other = Path(shutil.copy(weekly, weekly.with_name("other.yaml")))
    change(other, name="other", on_new_data="retrain", promote=None, tokenizer={"vocab_size": 360})
    pfm_flows.run(other, until="shard")
    changes = {"on_new_data": "retrain", "tokenizer.vocab_size": 350, "filter.pii": "keep"}
    experiment = pfm_flows.run(weekly, until="shard", overrides=changes)["stages"]
    write_jsonl(weekly.parent / "crawl/2.jsonl", stories(30, seed=2))
    pfm_flows.run(weekly)
    (workspace / "pretrain/notes.txt").write_text("mine")
    sightings = pfm_flows.why(weekly, "private")

    files = {path: path.stat().st_size for path in workspace.rglob("*") if path.is_file()}
    with recipe_lease(Workspace(str(workspace)), "other", give_up):
        assert pfm_flows.gc(weekly, remove=True)["busy"]
    shown = pfm_flows.gc(weekly)
    assert all(path.exists() for path in files)
    assert pfm_flows.gc(weekly, remove=True)["paths"] == shown["paths"]
    assert sum(size for path, size in files.items() if not path.exists()) == shown["bytes"] > 0
    assert not Path(experiment["tokenizer"]["path"]).exists()
    assert (pfm_flows.gc(weekly)["bytes"], (workspace / "pretrain/notes.txt").exists()) == (0, True)

    assert (ran(pfm_flows.run(weekly)), pfm_flows.why(weekly, "private")) == ([], sightings)
    assert pfm_core.load(pfm_flows.promote(weekly, rollback=True)["production"]["models"]["pretrain"])
    assert ran(pfm_flows.run(weekly, until="shard", overrides=changes)) == ["filter", "dedup", "tokenizer", "shard"]
    (weekly.parent / "crawl/2.jsonl").unlink()
    assert states(pfm_flows.plan(other))["shard"] == "cached"


def test_doctor_names_what_is_wrong(weekly):
    done = pfm("doctor", weekly, "--json", "--set", "sources.lost=nowhere")
    checks = {each["check"]: each for each in json.loads(done.stdout)["checks"]}
    assert (done.returncode, [name for name, each in checks.items() if each["state"] == "failed"]) == (
        1,
        ["sources.lost"],
    )
    assert "torch 2." in checks["versions"]["detail"]

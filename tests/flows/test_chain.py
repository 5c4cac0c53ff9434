"""One recipe through every stage, and what its workspace then allows."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import pfm_core
import pfm_flows
from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.pieces import Store
from pfm_flows.pipeline import open_pipeline
from pfm_flows.recipe_file import load_recipe
from samples import TINY_MODEL, pfm, read_jsonl, reviews, states, stories, write_jsonl, write_recipe

DATA = ["ingest", "filter", "dedup", "tokenizer", "shard"]
MODELS = ["pretrain", "finetune.mood", "evaluate.mood", "evaluate.fluency"]


@pytest.fixture(scope="module")
def chain(engines, tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("chain"), stories(500)
    long = " ".join(texts[:10])
    web = write_jsonl(folder / "web.jsonl", [*texts, texts[0], long, f"{long} The end.", "   ", "ha" * 500])
    web.write_text(web.read_text() + "{broken\n")
    (folder / "books").mkdir()
    for number, text in enumerate(stories(30, seed=1)):
        (folder / "books" / f"{number}.md").write_text(text)
    write_jsonl(folder / "train.jsonl", reviews(600, seed=1))
    write_jsonl(folder / "dev.jsonl", reviews(100, seed=2))
    recipe = write_recipe(
        folder,
        name="chain",
        sources={"web": "web.jsonl", "books": {"path": "books", "weight": 2}},
        tokenizer={"vocab_size": 400},
        pretrain={"model": TINY_MODEL, "tokens": "40k", "batch_tokens": 512, "workers": 2, "zero": 2},
        finetune={"mood": {"task": "classify", "train": "train.jsonl", "epochs": 4, "learning_rate": 0.005}},
        evaluate={
            "mood": {"task": "classify", "data": "dev.jsonl"},
            "fluency": {"task": "perplexity", "data": "dev.jsonl"},
        },
    )
    return recipe, pfm_flows.run(recipe)["stages"]


@pytest.fixture
def copy(chain, tmp_path):
    """The recipe and its workspace, moved to where a test may change them."""
    return shutil.copytree(chain[0].parent, tmp_path / "moved [1]") / "recipe.yaml"


def test_every_stage_runs_and_the_model_learns(chain):
    _, stages = chain
    assert states({"stages": stages}) == dict.fromkeys(DATA + MODELS, "ran")
    log = read_jsonl(f"{stages['pretrain']['path']}/metrics.jsonl")
    assert [(line["step"], line["tokens"]) for line in log] == [(step, 512 * step) for step in range(1, 80)]
    assert log[-1]["loss"] < 0.6 * log[0]["loss"]
    assert 0.3 < stages["pretrain"]["stats"]["bits_per_byte"] < 2
    assert stages["evaluate.mood"]["stats"]["examples"] == 100
    assert stages["evaluate.mood"]["stats"]["metrics"]["accuracy"] > 0.9
    assert 1 < stages["evaluate.fluency"]["stats"]["metrics"]["perplexity"] < 100


def test_every_document_is_accounted_for(chain):
    _, stages = chain
    arriving = 536
    for name in ("ingest", "filter", "dedup", "shard"):
        stats = stages[name]["stats"]
        assert stats["documents_in"] == arriving
        arriving = stats["documents_out"]
        assert stats["documents_in"] == arriving + sum(stats["dropped"].values()) + stats["unreadable"]
    assert stages["ingest"]["stats"]["unreadable"] == 1
    assert stages["filter"]["stats"]["dropped"] == {"empty": 1, "repetitive": 1}
    assert stages["dedup"]["stats"]["dropped"] == {"exact_duplicate": 1, "near_duplicate": 1}


def shard_rows(recipe, stages):
    names = Store(stages["shard"]["path"]).column("row_groups.parquet", "shard").unique().to_pylist()
    return [row for name in names for row in Store(f"{recipe.parent}/workspace/pieces").get(name).to_pylist()]


def test_shards_hold_the_kept_documents_but_not_the_held_out(chain, tmp_path):
    recipe, stages = chain
    pfm_flows.export(recipe, "dedup", tmp_path / "kept.jsonl")
    kept = {document["id"]: document["text"] for document in read_jsonl(tmp_path / "kept.jsonl")}
    tokenizer = pfm_core.load(stages["pretrain"]["path"]).tokenizer
    trained = {row["id"]: tokenizer.decode(row["tokens"]) for row in shard_rows(recipe, stages)}
    held_out = {row["id"]: row["text"] for row in Store(stages["shard"]["path"]).get("held_out.parquet").to_pylist()}
    assert held_out
    assert not held_out.keys() & trained.keys()
    assert trained | held_out == kept


def test_outputs_change_only_with_a_stage_version(chain):
    """If this fails, raise `version` in the stage whose output changed, so that users' caches rerun it."""
    recipe, stages = chain
    versions = {name: stage.version for name, stage in open_pipeline(load_recipe(recipe)).stages.items()}
    assert versions == dict.fromkeys(DATA + MODELS, 1) | {
        "tokenizer": 2,
        "shard": 2,
        "pretrain": 3,
        "finetune.mood": 4,
    } | dict.fromkeys(MODELS[2:], 2)
    assert storage.digest(shard_rows(recipe, stages)) == "bdb519764f00534d6e38b7ee26c9a6f3"
    assert stages["pretrain"]["stats"]["loss"] == pytest.approx(1.0158, abs=2e-3)
    assert stages["evaluate.fluency"]["stats"]["metrics"]["bits_per_byte"] == pytest.approx(0.4163, abs=2e-3)


def test_a_second_run_is_cached_and_starts_no_ray(chain):
    script = "import sys, json, pfm_flows; print(json.dumps([pfm_flows.run(sys.argv[1]), list(sys.modules)]))"
    done = subprocess.run([sys.executable, "-c", script, chain[0]], capture_output=True, text=True, check=True)
    result, modules = json.loads(done.stdout)
    assert set(states(result).values()) == {"cached"}
    assert not {"ray", "torch"} & set(modules)


def test_a_new_learning_rate_reruns_pretrain_and_what_follows(copy):
    plan = pfm_flows.plan(copy, overrides=["pretrain.learning_rate=0.001"])
    assert states(plan) == dict.fromkeys(DATA, "cached") | dict.fromkeys(MODELS, "pending")
    assert plan["stages"]["pretrain"]["reason"] == "learning_rate changed from 0.02 to 0.001"
    assert plan["stages"]["finetune.mood"]["reason"] == "waits for pretrain"


def test_placement_and_a_touched_file_change_nothing(copy):
    (copy.parent / "web.jsonl").touch()
    overrides = {"pretrain.workers": 1, "pretrain.zero": 3, "pretrain.log_every": 5, "finetune.mood.micro_batch": 2}
    assert set(states(pfm_flows.plan(copy, overrides=overrides)).values()) == {"cached"}


def test_a_changed_task_file_reruns_only_its_evaluations(copy):
    write_jsonl(copy.parent / "dev.jsonl", reviews(50, seed=3))
    result = pfm_flows.run(copy)
    assert [name for name, state in states(result).items() if state == "ran"] == MODELS[2:]
    assert result["stages"]["evaluate.mood"]["reason"] == "the file in evaluate.mood.data changed"


@pytest.mark.parametrize("stage", DATA)
def test_a_stage_reruns_alone_and_leaves_the_rest_cached(copy, stage):
    result = pfm_flows.run(copy, only=stage)
    assert states(result) == dict.fromkeys(DATA + MODELS, "cached") | {stage: "ran"}
    assert result["stages"][stage]["path"].endswith("-2")


def test_one_worker_gives_the_losses_of_two(chain, copy):
    alone = pfm_flows.run(copy, only="pretrain", overrides={"pretrain.workers": 1, "pretrain.zero": 0})["stages"]
    one, two = (read_jsonl(f"{stages['pretrain']['path']}/metrics.jsonl") for stages in (alone, chain[1]))
    assert (alone["pretrain"]["stats"]["workers"], chain[1]["pretrain"]["stats"]["workers"]) == (1, 2)
    assert [line["loss"] for line in one] == pytest.approx([line["loss"] for line in two], abs=1e-4)


@pytest.mark.slow
def test_zero_3_gives_the_same_losses_and_held_out_score(chain, copy):
    overrides = {"pretrain.zero": 3, "pretrain.activation_checkpointing": True}
    found, expected = pfm_flows.run(copy, only="pretrain", overrides=overrides)["stages"], chain[1]
    for figure in ("loss", "bits_per_byte"):
        assert found["pretrain"]["stats"][figure] == pytest.approx(expected["pretrain"]["stats"][figure], abs=1e-3)


def test_the_export_loads_in_transformers(chain, tmp_path):
    assert pfm("export", chain[0], "pretrain", tmp_path).returncode == 0
    ours, text = pfm_core.load(tmp_path), "The warm  otter\twakes ▁ 猫."
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == ours.tokenizer.encode(text)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(theirs(ids).logits, ours(ids), atol=1e-4, rtol=0)


def test_an_export_overwrites_nothing_of_the_users(chain, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(Mistake, match="already holds"):
        pfm_flows.export(chain[0], "pretrain", tmp_path)
    with pytest.raises(Mistake, match="input files"):
        pfm_flows.export(chain[0], "dedup", chain[0].parent / "web.jsonl")


def test_generate_and_eval_commands(chain):
    recipe, stages = chain
    assert pfm("generate", stages["pretrain"]["path"], "The", "--temperature", 0).stdout.startswith("The ")
    data = recipe.parent / "dev.jsonl"
    scored = pfm("eval", stages["finetune.mood"]["path"], "--task", "classify", "--data", data, "--json")
    assert json.loads(scored.stdout) == stages["evaluate.mood"]["stats"] | {"overlap": {}}


def test_a_trained_model_is_taken_as_it_is_or_continued(chain, copy):
    model, expected = chain[1]["pretrain"]["path"], chain[1]["evaluate.fluency"]["stats"]["metrics"]
    evaluate = {"fluency": {"task": "perplexity", "data": "dev.jsonl"}}
    stages = pfm_flows.run(write_recipe(copy.parent, pretrain={"from": model}, evaluate=evaluate))["stages"]
    assert stages["evaluate.fluency"]["stats"]["metrics"] == pytest.approx(expected)
    recipe = write_recipe(copy.parent, sources={"books": "books"}, pretrain={"from": model})
    assert pfm_flows.run(recipe)["stages"]["pretrain"]["stats"]["loss"] < 1.2 * chain[1]["pretrain"]["stats"]["loss"]


def test_prefect_records_each_stage(chain, ui):
    tasks = ui.tasks(ui.runs("chain")[0])
    assert [(task["name"], task["state_type"]) for task in tasks] == [(name, "COMPLETED") for name in DATA + MODELS]

"""Finetunes and evaluations in a recipe, and the commands around them."""

import csv
import json

import pyarrow.parquet as pq
import pytest

import pfm_flows
from core import finetunes
from pfm_core.errors import Mistake
from pfm_core.tasks.settings import Asking
from pfm_flows import prediction
from samples import TINY_MODEL, pfm, read_jsonl, reviews, states, stories, write_jsonl, write_recipe

MOOD = {"task": "classify", "columns": {"text": "body"}}


@pytest.fixture(scope="module")
def tasks(engines, tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("tasks"), stories(200)
    write_jsonl(folder / "corpus.jsonl", texts)
    write_jsonl(folder / "prose.jsonl", [*texts[:3], "Nothing in these nine words was ever seen before.", "Too short."])
    train, dev = (
        [{"body": each["text"], "label": each["label"]} for each in reviews(*size)] for size in ((300, 1), (50, 2))
    )
    write_jsonl(folder / "train.jsonl", train)
    write_jsonl(folder / "dev.jsonl", [*train[:2], *(each for each in dev if each not in train)][:41])
    finetunes.write_examples(folder / "choices.jsonl", "choice", 9, seed=0)
    recipe = write_recipe(
        folder,
        sources={"web": "corpus.jsonl"},
        tokenizer={"vocab_size": 400},
        pretrain={"model": TINY_MODEL, "tokens": "20k", "batch_tokens": 512},
        finetune={
            "big": MOOD | {"train": "train.jsonl", "learning_rate": 0.005, "validation": "dev.jsonl"},
            "mood": MOOD
            | {"train": "train.jsonl", "method": "lora", "teacher": "big", "unlabeled": "dev.jsonl", "epochs": 1},
        },
        evaluate={
            "mood": MOOD | {"data": "dev.jsonl", "against": "big", "workers": 2},
            "prose": {"task": "perplexity", "data": "prose.jsonl"},
            "pick": {"task": "choice", "data": "choices.jsonl", "shots": 6},
        },
    )
    return recipe, pfm_flows.run(recipe)["stages"]


def test_an_evaluation_on_two_workers_equals_the_command(tasks, tmp_path):
    (recipe, stages), file = tasks, tmp_path / "rows.jsonl"
    options = [
        "--task",
        "classify",
        "--data",
        recipe.parent / "dev.jsonl",
        "--columns",
        "text=body",
        "--predictions",
        file,
    ]
    alone = json.loads(
        pfm(
            "eval", stages["finetune.mood"]["path"], *options, "--against", stages["finetune.big"]["path"], "--json"
        ).stdout
    )
    stats, rows = stages["evaluate.mood"]["stats"], read_jsonl(f"{stages['evaluate.mood']['path']}/predictions.jsonl")
    assert (stats["metrics"], stats["against"]["metrics"]) == (alone["metrics"], alone["against"]["metrics"])
    assert (
        stats["against"]["metrics"]["accuracy"]["theirs"]
        == stages["finetune.big"]["stats"]["validation"]["score"]
        > 0.9
    )
    assert [row["line"] for row in rows] == list(range(1, 42))
    assert [row["confidence"] for row in rows] == pytest.approx(
        [row["confidence"] for row in read_jsonl(file)], abs=1e-5
    )
    assert stages["finetune.mood"]["stats"]["pseudo_labelled"] == 41


def test_overlap_and_truncation_are_counted(tasks):
    stages = tasks[1]
    assert stages["evaluate.mood"]["stats"]["overlap"]["train"]["examples"] == 2
    stats, rows = stages["evaluate.prose"]["stats"], read_jsonl(f"{stages['evaluate.prose']['path']}/predictions.jsonl")
    assert [row["overlaps"] for row in rows] == [["corpus"]] * 3 + [[]] * 2
    assert stats["overlap"]["corpus"]["metrics_without"]["perplexity"] > 3 * stats["metrics"]["perplexity"]
    assert stages["evaluate.pick"]["stats"]["truncated"] == 9


def test_preview_shows_what_is_read_and_scored(tasks):
    shown = pfm_flows.preview(tasks[0], examples=1, overrides=["evaluate.pick.shots=0"])["tasks"]
    [trained], [picked] = shown["finetune.mood"]["examples"], shown["evaluate.pick"]["examples"]
    first, choice = (read_jsonl(tasks[0].parent / name)[0] for name in ("train.jsonl", "choices.jsonl"))
    assert (trained["sequences"][0]["input"], trained["answer"]) == (f"<|endoftext|>{first['body']} =>", first["label"])
    assert picked["sequences"] == [{"input": choice["prompt"], "scored": f" {each}"} for each in choice["choices"]]


def test_predict_finds_the_columns_and_writes_text_as_text(tasks, tmp_path):
    model = tasks[1]["finetune.big"]["path"]
    (tmp_path / "new.txt").write_text("The warm mill hides a pilot.\n\n=The cold otter greets a baker.\n")
    assert pfm("predict", model, tmp_path / "new.txt", "-o", tmp_path / "new.csv").returncode == 0
    rows = list(csv.DictReader((tmp_path / "new.csv").read_text("utf-8-sig").splitlines()))
    assert [(row["line"], row["text"][:2]) for row in rows] == [("1", "Th"), ("3", "'=")]
    assert rows[0]["prediction"] == "good"
    assert "holds the examples" in pfm("predict", model, tmp_path / "new.csv", "-o", tmp_path / "new.csv").stderr


def test_a_large_file_is_predicted_on_ray_in_its_order(tasks, tmp_path, monkeypatch):
    from pfm_core.tasks.prediction_files import write_predictions

    monkeypatch.setattr(prediction, "PART", 20)
    given = tasks[1]["finetune.big"]["path"], str(tasks[0].parent / "train.jsonl"), Asking(task="classify")
    alone = [row["prediction"] for row in prediction.predict(*given, workers=1)]
    monkeypatch.setattr(prediction, "_rows", None)  # in this process
    assert write_predictions(str(tmp_path / "rows.parquet"), prediction.predict(*given)) == 300
    assert pq.read_table(tmp_path / "rows.parquet")["prediction"].to_pylist() == alone


def test_only_a_lora_finetune_exports_an_adapter(tasks, tmp_path):
    pfm_flows.export(tasks[0], "finetune.mood", tmp_path, format="peft")
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 16
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(Mistake, match="already holds other files"):
        pfm_flows.export(tasks[0], "finetune.mood", tmp_path, format="peft")
    with pytest.raises(Mistake, match="method: lora"):
        pfm_flows.export(tasks[0], "finetune.big", tmp_path, format="peft")


def test_what_reruns(tasks):
    def pending(*overrides):
        return [
            name for name, state in states(pfm_flows.plan(tasks[0], overrides=overrides)).items() if state == "pending"
        ]

    assert pending("evaluate.mood.workers=1", "finetune.big.zero=2") == []
    assert pending("evaluate.pick.seed=1") == ["evaluate.pick"]
    assert pending("finetune.big.validation=10%") == ["finetune.big", "finetune.mood", "evaluate.mood"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["evaluate.mood.of=pretrain"], "evaluate.mood: This qwen3 is a causal language model"),
        (["evaluate.mood.columns.label=body"], r"dev\.jsonl:1: the model was not trained on the label 'The "),
        (["evaluate.pick.shots=9"], "other examples to show, not 9"),
        (["evaluate.prose.shots=1"], "perplexity has no setting `shots`"),
        (["evaluate.pick.layout=squad"], "for the task answer-span"),
        (["finetune.big.teacher=mood"], "'mood' must come before"),
        (["finetune.big.metric=micro_f1"], "cannot be chosen by 'micro_f1'"),
        (["finetune.big.rank=4"], "needs `method: lora`"),
        (["finetune.big.both_orders=true"], "must be a pair"),
        (["finetune.big.validation=120%"], "neither a file nor a share"),
        (["finetune.mood.columns.label={label}!"], "teacher: its labels are bad, good"),
        (["pretrain.model.family=bert", "finetune.big.lm_loss=0.5"], "needs a causal language model"),
    ],
)
def test_mistakes_are_found_before_any_work(tasks, overrides, message):
    with pytest.raises(Mistake, match=message):
        pfm_flows.plan(
            tasks[0], overrides=dict(each.split("=") for each in overrides) if "{" in overrides[0] else overrides
        )

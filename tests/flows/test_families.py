"""One recipe, in which only the family changes."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import pfm_core
import pfm_flows
from pfm_core.errors import Mistake
from pfm_flows.cli import app
from samples import TINY_MODEL, change, gibberish, read_jsonl, reviews, stories, write_jsonl, write_recipe

# One of each way through the pipeline. The contract test has all neural families, and the benchmarks run all.
FAMILIES = ["bert", "ngram", pytest.param("word2vec", marks=pytest.mark.slow)]
LENGTHY = [pytest.mark.slow, pytest.mark.lengthy]
FAMILIES += [pytest.param(name, marks=LENGTHY) for name in ("t5", "electra", "elmo", "glove")]


@pytest.fixture(scope="module")
def recipe(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    write_jsonl(folder / "stories.jsonl", [{"id": f"s{n}", "text": text} for n, text in enumerate(stories(500))])
    write_jsonl(folder / "train.jsonl", reviews(300, seed=1))
    write_jsonl(folder / "dev.jsonl", reviews(40, seed=2))
    (folder / "pairs.tsv").write_text("river\tbaker\t9\nwarm\tcold\t8\nriver\thides\t1\ncold\tfollows\t2\n")
    pretrain = {"model": TINY_MODEL, "tokens": "40k", "batch_tokens": 512}
    return write_recipe(folder, sources={"tales": "stories.jsonl"}, pretrain=pretrain)


def run(recipe, family, **more):
    return pfm_flows.run(recipe, overrides={"pretrain.model.family": family, **more})["stages"]


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_runs_through_the_pipeline(recipe, family):
    mood = {
        "mood": {
            "task": "classify",
            "train": "train.jsonl",
            "epochs": 10,
            "learning_rate": 0.01 if family in ("word2vec", "glove") else 0.003,
        }
    }
    evaluate = {
        "mood": {"task": "classify", "data": "dev.jsonl"},
        "pairs": {"task": "word-similarity", "data": "pairs.tsv"},
    }
    if family == "ngram":
        mood, evaluate = {}, {"prose": {"task": "perplexity", "data": "dev.jsonl"}}
    elif family == "t5":  # whose tokenizer learns few whole words from so little
        del evaluate["pairs"]
    stages = run(recipe, family, finetune=mood, evaluate=evaluate)
    assert pfm_core.load(stages["pretrain"]["path"]).architecture.family == family
    assert (
        2
        < stages["tokenizer"]["stats"]["bytes_per_token"]["tales"]
        == pytest.approx(stages["shard"]["stats"]["sources"]["tales"]["bytes_per_token"], rel=0.05)
    )
    assert "trained with pfm" in Path(stages["pretrain"]["path"], "README.md").read_text()
    if family == "ngram":
        assert stages["evaluate.prose"]["stats"]["metrics"]["perplexity"] < 8
    else:
        first, *_, last = read_jsonl(Path(stages["pretrain"]["path"], "metrics.jsonl"))
        assert last["loss"] < first["loss"]
        assert stages["evaluate.mood"]["stats"]["metrics"]["accuracy"] > 0.8
    [fate] = pfm_flows.why(recipe, "s7", overrides={"pretrain.model.family": family})["documents"]
    assert stages["pretrain"]["path"] in [model["path"] for model in fate["models"]]


def test_the_commands_for_an_encoder(recipe, tmp_path):
    stats, model = (pretrain := run(recipe, "bert")["pretrain"])["stats"], pretrain["path"]
    assert stats["held_out"].keys() == {"masked", "sentence"}
    line = read_jsonl(Path(model, "metrics.jsonl"))[0]
    assert line["loss"] == pytest.approx(line["loss/masked"] + line["loss/sentence"])

    assert len(command("fill", model, "The [MASK] mill", "--top-k", 3, "--json")["masks"][0]) == 3
    assert "%" in command("fill", model, "The [MASK] mill")
    assert (
        command("eval", model, "--task", "pseudo-perplexity", "--data", recipe.parent / "dev.jsonl", "--json")[
            "metrics"
        ]["pseudo_perplexity"]
        < 20
    )
    drawn = command("attention", model, "The mill $^$", tmp_path / "a.png", "--layer", 1, "--json")
    assert (drawn["tokens"][:3], len(drawn["weights"])) == (["[CLS]", "The", "mill"], 2)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    (lines := tmp_path / "lines.txt").write_text("The mill\n\nA river\n")
    command("embed", model, tmp_path / "lines.npy", "--data", lines)
    command("embed", model, tmp_path / "one.npy", "--text", "A river")
    np.testing.assert_allclose(np.load(tmp_path / "lines.npy")[1:], np.load(tmp_path / "one.npy"), atol=1e-5)
    assert command("embed", model, tmp_path / "words.vec", "--json")["width"] == 32
    with pytest.raises(Mistake, match="holds the texts"):
        command("embed", model, recipe.parent / "dev.jsonl", "--data", recipe.parent / "dev.jsonl")
    with pytest.raises(Mistake, match="pfm fill"):
        command("generate", model, "The")


def test_preview_shows_the_examples_of_a_step(recipe):
    family = ("--set", "pretrain.model.family=bert")
    examples = command("preview", recipe, "--examples", 8, *family, "--json")["examples"]
    assert {each.get("second_text") for each in examples} >= {"is next", "is not next"}
    assert all(
        target
        for each in examples
        for token, target in zip(each["tokens"], each["targets"], strict=True)
        if "MASK" in token
    )
    assert "[MASK]→" in command("preview", recipe, *family)
    [example] = pfm_flows.preview(recipe, examples=1, overrides={"pretrain.model.family": "t5"})["examples"]
    assert example["output"].startswith("<extra_id_0>")
    assert "<extra_id_0>" in example["input"]


@pytest.mark.slow
@pytest.mark.lengthy
def test_an_encoder_is_trained_on_by_another_objective_and_swept(recipe):
    start = run(recipe, "bert")["pretrain"]
    settings = {"from": start["path"], "objective": "span-boundary", "tokens": "10k", "batch_tokens": 512}
    held_out = pfm_flows.run(recipe, overrides={"pretrain": settings})["stages"]["pretrain"]["stats"]["held_out"]
    assert held_out["masked"] < start["stats"]["held_out"]["masked"] + 1
    rows = pfm_flows.sweep(recipe, {"pretrain.tokens": ["1k", "40k"]}, overrides={"pretrain.model.family": "bert"})[
        "variants"
    ]
    assert [row["variant"] for row in rows] == ["pretrain.tokens=40k", "pretrain.tokens=1k"]


def test_an_ngram_model_filters_out_what_surprises_it(recipe, tmp_path):
    rng, good = random.Random(0), stories(20, seed=9)
    jumbled = [" ".join(rng.sample(text.split(), len(text.split()))) for text in good]
    write_jsonl(tmp_path / "mixed.jsonl", [*good, *jumbled, *gibberish(5)])
    settings = {"perplexity": run(recipe, "ngram")["pretrain"]["path"], "thresholds": {"perplexity": 20}}
    filtering = write_recipe(tmp_path, sources={"mixed": "mixed.jsonl"}, filter=settings)
    assert pfm_flows.run(filtering, until="filter")["stages"]["filter"]["stats"]["dropped"] == {"perplexity": 25}
    pfm_flows.export(filtering, "filter", tmp_path / "kept.jsonl")
    assert [each["text"] for each in read_jsonl(tmp_path / "kept.jsonl")] == good
    change(filtering, filter={"perplexity": run(recipe, "bert")["pretrain"]["path"]})
    with pytest.raises(Mistake, match="should be an ngram"):
        pfm_flows.plan(filtering)


@pytest.mark.parametrize(
    ("family", "more", "message"),
    [
        ("bret", {}, "Did you mean 'bert'"),
        ("qwen2", {}, "no new qwen2"),
        ("gpt1", {"pretrain.objective": "mlm"}, "cannot be trained by mlm. Choose from: causal"),
        ("bert", {"pretrain.objective": {"window": 3}}, "nsp has no window"),
        ("bert", {"pretrain.model.order": 3}, "bert has no order"),
        ("t5", {"pretrain.model.version": 2}, "Choose from: 1.1, 1.0"),
        ("t5", {"tokenizer.vocab_size": 380}, "at least 394"),
        ("glove", {"tokenizer.kind": "bpe"}, "needs `word`"),
        ("roberta", {"tokenizer.lowercase": True}, "no such setting"),
        ("glove", {"on_new_data": "continue"}, "cannot be trained on"),
        ("bert", {"promote": "pretrain.bits_per_byte < 2"}, "no score"),
        ("bert", {"evaluate.x": {"task": "perplexity", "data": "dev.jsonl"}}, "pseudo-perplexity"),
        ("ngram", {"finetune.x": {"task": "classify", "train": "train.jsonl"}}, "no weights to finetune"),
        ("bert", {"tokenizer.from": "./plain"}, "no mask token"),
    ],
)
def test_what_does_not_suit_a_family_is_refused_before_any_work(recipe, tokenizer, family, more, message):
    pfm_core.storage.write_folder(str(recipe.parent / "plain"), tokenizer.files())
    with pytest.raises(Mistake, match=message):
        pfm_flows.plan(recipe, overrides={"pretrain.model.family": family, **more})


@pytest.mark.parametrize("given", ["sop", "mlm+sop", ["mlm", "sop"], {"kind": "SOP"}])
def test_an_objective_is_named_in_several_ways(recipe, given):
    plan = pfm_flows.plan(recipe, overrides={"pretrain.model.family": "bert", "pretrain.objective": given})
    assert plan["stages"]["pretrain"]["settings"]["objective"]["kind"] == "sop"

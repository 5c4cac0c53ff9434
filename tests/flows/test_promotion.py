"""New data, promotion and rollback."""

import json
from collections import Counter
from pathlib import Path

import pytest
import transformers

import pfm_flows
from pfm_core.errors import Mistake, Rejection
from pfm_flows.conditions import Condition
from samples import change, gibberish, pfm, ran, read_jsonl, states, stories, write_jsonl
from services import web_server


def new_crawl(recipe, number, texts):
    write_jsonl(
        recipe.parent / f"crawl/{number}.jsonl", [{"id": f"n{number}-{n}", "text": t} for n, t in enumerate(texts)]
    )


def version(recipe):
    return pfm_flows.status(recipe)["production"]["version"]


@pytest.mark.parametrize(
    ("text", "production", "passing", "failing"),
    [
        ("a.accuracy >= 80%", None, 0.8, 0.79),
        ("a.accuracy>=production-0.1", 0.8, 0.7, 0.69),
        ("a-b.perplexity < production + 5%", 20, 20.9, 21),
        ("a.f1 > production", 0.5, 0.51, float("nan")),
    ],
)
def test_conditions(text, production, passing, failing):
    limit = (condition := Condition.parse(text)).limit(production)
    assert (condition.holds(passing, limit), condition.holds(failing, limit)) == (True, False)


@pytest.mark.parametrize(
    ("condition", "message"),
    [("prose.perplexty < 9", "Did you mean 'prose.perplexity'"), ("prose.perplexity is low", "is no condition")],
)
def test_a_wrong_condition_is_refused_before_any_work(weekly, condition, message):
    with pytest.raises(Mistake, match=message):
        pfm_flows.plan(weekly, overrides={"promote": condition})


def test_the_first_model_is_promoted_and_nothing_is_left_to_do(weekly, tmp_path):
    assert (version(weekly), ran(pfm_flows.run(weekly))) == (1, [])
    pfm_flows.export(weekly, "production", tmp_path / "out")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.hidden_size == 32
    card = (tmp_path / "out/README.md").read_text()
    for shown in ("## Data", "| web | dedup |", "learning_rate: 0.02", "FLOPs", "| prose.perplexity |"):
        assert shown in card
    assert str(weekly.parent.parent.parent) not in card


def test_production_is_trained_on_with_a_replay_and_can_be_rolled_back(weekly):
    first = pfm_flows.status(weekly)["stages"]
    pieces = set(weekly.parent.glob("workspace/pieces/*/*.parquet"))
    times = {path: path.stat().st_mtime_ns for path in pieces if path.parent.name in ("documents", "shards")}
    new_crawl(weekly, 2, stories(200, seed=2))
    second = (result := pfm_flows.run(weekly))["stages"]
    assert ran(result) == ["ingest", "filter", "dedup", "shard", "pretrain", "evaluate.prose", "promote"]
    assert second["tokenizer"]["path"] == first["tokenizer"]["path"]
    losses = [read_jsonl(f"{each['pretrain']['path']}/metrics.jsonl") for each in (first, second)]
    assert losses[1][0]["loss"] < 1.3 * losses[0][-1]["loss"] < losses[0][0]["loss"]
    assert all(path.stat().st_mtime_ns == time for path, time in times.items() if path.parent.name == "documents")

    tokens, seen = Counter(), set()
    for step in range(1, second["pretrain"]["stats"]["steps"] + 1):
        for document in pfm_flows.trace(weekly, step)["documents"]:
            tokens[document["id"].startswith("n2-")] += document["tokens"]
            seen.add(document["id"])
    assert tokens[False] / tokens.total() == pytest.approx(0.25, abs=0.02)
    added = second["shard"]["stats"]["documents_out"] - first["shard"]["stats"]["documents_out"]
    assert sum(name.startswith("n2-") for name in seen) >= added - 3

    scores = second["promote"]["stats"]["scores"]["prose.perplexity"]
    assert scores["production"] == first["evaluate.prose"]["stats"]["metrics"]["perplexity"]
    assert (version(weekly), ran(pfm_flows.run(weekly))) == (2, [])

    assert pfm_flows.promote(weekly, rollback=True)["production"]["models"]["pretrain"] == first["pretrain"]["path"]
    assert (ran(pfm_flows.run(weekly)), version(weekly)) == ([], 1)
    with pytest.raises(Rejection, match="version 2, which was replaced"):
        pfm_flows.run(weekly, overrides={"promote": []})
    with pytest.raises(Mistake, match="no earlier"):
        pfm_flows.promote(weekly, rollback=True)
    assert pfm_flows.promote(weekly, to=2)["production"]["version"] == 2

    new_crawl(weekly, 3, stories(50, seed=2))
    assert states(pfm_flows.run(weekly))["pretrain"] == "cached", "copies of known documents are not new"


@pytest.mark.slow
def test_a_worse_model_is_rejected_and_people_hear_of_it_once(weekly, ui):
    new_crawl(weekly, 2, gibberish(150))
    write_jsonl(weekly.parent / "dev.jsonl", stories(20, seed=5))
    with web_server() as (url, posted):
        change(weekly, promote="prose.perplexity <= production", notify=f"{url}/hook/secret-path")
        with pytest.raises(Rejection, match=r"prose\.perplexity <= production does not hold"):
            pfm_flows.run(weekly)
        assert ui.runs("weekly")[-1]["state_name"] == "Rejected"
        again = pfm("run", weekly, "--json")
    assert (again.returncode, version(weekly)) == (3, 1)
    assert [(each["event"], each["recipe"]) for each in posted] == [("rejected", "weekly")]

    verdict = json.loads(again.stdout)["stages"]["promote"]["stats"]
    production = pfm_flows.status(weekly)["production"]["models"]["pretrain"]
    scored = pfm("eval", production, "--task", "perplexity", "--data", weekly.parent / "dev.jsonl", "--json")
    expected = json.loads(scored.stdout)["metrics"]["perplexity"]
    assert verdict["scores"]["prose.perplexity"]["production"] == pytest.approx(expected), "on today's examples"
    assert "NOT MET" in Path(json.loads(again.stdout)["report"]).read_text()

    assert pfm("promote", weekly).returncode == 3
    assert (pfm("promote", weekly, "--force").returncode, version(weekly)) == (0, 2)


def test_the_other_ways_with_new_data(weekly):
    new_crawl(weekly, 2, stories(50, seed=2))
    change(weekly, on_new_data="data-only")
    result = pfm_flows.run(weekly)
    assert ran(result) == ["ingest", "filter", "dedup", "shard"]
    assert "data-only" in result["stages"]["pretrain"]["reason"]
    asked = pfm_flows.plan(weekly, until="pretrain")["stages"]["pretrain"]
    assert (asked["reason"], "continues" in asked["settings"]) == ("the output of shard changed", False)

    retrain = pfm_flows.plan(weekly, overrides=["on_new_data=retrain"])["stages"]["tokenizer"]
    assert retrain["state"] == "pending"
    assert result["stages"]["tokenizer"]["path"] in retrain["settings"]["to keep the last one"]
    wider = pfm_flows.plan(weekly, overrides=["on_new_data=continue", "pretrain.model.width=64"])["stages"]["pretrain"]
    assert "continues" not in wider["settings"]

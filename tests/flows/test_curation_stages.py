"""The options of filter and dedup, through whole runs."""

import json
import os
from pathlib import Path

import pytest

import pfm_flows
from pfm_core.errors import Mistake
from pfm_core.pieces import Store
from pfm_flows.stages import dedup
from pfm_flows.workspace import Artifact
from samples import pfm, read_jsonl, reviews, stories, write_jsonl, write_recipe

pytestmark = pytest.mark.usefixtures("engines")


def curate(folder, records, **sections):
    """The kept texts by id, and the stages' reports."""
    write_jsonl(folder / "a.jsonl", records)
    recipe = write_recipe(folder, **{"sources": {"web": "a.jsonl"}, **sections})
    stages = pfm_flows.run(recipe, until="dedup")["stages"]
    for stats in (stages[name]["stats"] for name in ("ingest", "filter", "dedup")):
        assert stats["documents_in"] == stats["documents_out"] + sum(stats["dropped"].values()) + stats["unreadable"]
    assert stages["dedup"]["stats"]["documents_in"] == stages["filter"]["stats"]["documents_out"]
    pfm_flows.export(recipe, "dedup", folder / "kept.jsonl")
    return {document["id"]: document["text"] for document in read_jsonl(folder / "kept.jsonl")}, stages


def test_filters_together_and_why(tmp_path):
    english = "Please write to me at someone@mail.example.org when you have the time."
    records = [
        {"id": "kept", "text": english},
        {"id": "copy", "text": english.replace("someone", "another")},
        {"id": "german", "text": "Der Hund schläft den ganzen Tag im Garten."},
        {"id": "spam", "text": "This is a fine sentence.", "url": "https://a.spam.example/1"},
        {"id": "old", "text": "This is another fine sentence.", "year": 1990},
    ]
    (tmp_path / "blocked.txt").write_text("\ufeffspam.example\r\n")
    (tmp_path / "mine.py").write_text("def recent(document):\n    return document.get('year', 2020) > 2000\n")
    settings = {"languages": ["en"], "pii": "redact", "block": "blocked.txt", "function": "mine.py:recent"}
    kept, stages = curate(tmp_path, records, filter=settings)
    assert kept == {"kept": "Please write to me at email@example.com when you have the time."}
    assert stages["filter"]["stats"]["dropped"] == {"language": 1, "blocked_url": 1, "function": 1}
    samples = json.loads(Path(stages["filter"]["path"], "samples.json").read_text())
    assert samples["web"]["language"] == [records[2]]

    recipe = tmp_path / "recipe.yaml"
    [fate] = json.loads(pfm("why", recipe, "german", "--json").stdout)["documents"]
    assert (fate["stage"], fate["reason"], fate["signals"]["language"]) == ("filter", "language", "de")
    assert "Dropped by dedup as exact_duplicate; the survivor is kept." in pfm("why", recipe, "copy").stdout
    assert pfm_flows.why(recipe, "kept")["documents"][0]["kept"]
    with pytest.raises(Mistake, match="No document has the id 'other'"):
        pfm_flows.why(recipe, "other")

    (tmp_path / "mine.py").write_text("def recent(document):\n    document['text']\n")
    assert "filter.function" in pfm_flows.plan(recipe)["stages"]["filter"]["reason"]
    with pytest.raises(Mistake, match="returned None"):
        pfm_flows.run(recipe, until="filter")


def test_a_new_threshold_measures_nothing_again(tmp_path):
    def stored():
        folders = (tmp_path / "workspace/pieces" / kind for kind in ("documents", "signals", "signatures"))
        return {entry.name: entry.inode() for folder in folders for entry in os.scandir(folder)}

    strict, _ = curate(tmp_path, stories(100), filter={"preset": "fineweb", "thresholds": {"gopher_stop_words": None}})
    before = stored()
    lenient = {"preset": "fineweb", "thresholds": {"gopher_stop_words": None, "gopher_few_words": 20}}
    kept, stages = curate(tmp_path, stories(100), filter=lenient)
    assert stages["filter"]["reason"] == "web.thresholds.gopher_few_words changed from 50.0 to 20.0"
    assert strict.keys() < kept.keys()
    assert stored() == before


def test_edits_do_not_change_what_is_held_out(tmp_path):
    texts, splits = [f"{story} Ask me@mail.example.org." for story in stories(100)], []
    for pii in ("keep", "redact"):
        pieces = Artifact.at(curate(tmp_path, texts, filter={"pii": pii})[1]["dedup"]["path"]).pieces()
        splits.append(Store(f"{tmp_path}/workspace/pieces").column(pieces[0].verdicts, "split").to_pylist())
    assert "held_out" in splits[0]
    assert splits[0] == splits[1]


def test_a_source_changes_only_the_keys_that_it_sets(tmp_path):
    sources = {"web": {"path": "a.jsonl", "filter": {"preset": "none"}}}
    kept, _ = curate(tmp_path, ["***", "me@mail.example.org"], sources=sources, filter={"pii": "redact"})
    assert list(kept.values()) == ["***", "email@example.com"]


def test_a_classifier_of_the_users_examples(tmp_path):
    for mood in ("good", "bad"):
        write_jsonl(tmp_path / f"{mood}.jsonl", [each for each in reviews(200, seed=1) if each["label"] == mood])
    records = reviews(50, seed=2)
    kept, _ = curate(tmp_path, records, filter={"quality": {"good": "good.jsonl", "bad": "bad.jsonl"}})
    assert set(kept.values()) == {each["text"] for each in records if each["label"] == "good"}


def test_a_supplied_fasttext_model(tmp_path):
    from pfm_core.corpus.filters.language import model_path

    texts = ["Der Hund schläft den ganzen Tag im Garten.", "The dog sleeps in the garden all day."]
    kept, _ = curate(tmp_path, texts, filter={"quality": {"model": model_path(), "label": "de"}})
    assert list(kept.values()) == texts[:1]


def test_decontamination(tmp_path):
    long, short = " ".join(stories(1, seed=5)[0].split()[:18]), "Which planet is the one nearest to the sun today?"
    write_jsonl(tmp_path / "tasks/quiz/dev.jsonl", [{"question": {"stem": short}, "choices": ["Mercury"]}])
    (tmp_path / "tasks/read.tsv").write_text(f"passage\tlabel\n{long}\t1\n")
    texts = [f"Quiz: {short.upper()}", f"As in {' '.join(long.split()[2:16])}", " ".join(long.split()[:12]), "Mercury"]
    kept, stages = curate(tmp_path, texts, dedup={"decontaminate": ["tasks/quiz/dev.jsonl", "tasks/read.tsv"]})
    assert list(kept.values()) == texts[2:]
    assert stages["dedup"]["stats"]["contaminated_by"] == {"quiz/dev.jsonl": 1, "read.tsv": 1}


@pytest.mark.parametrize(("keep", "survivor"), [(None, "a"), ("score", "c"), ("-score", "b")])
def test_keep_names_the_survivor(tmp_path, keep, survivor):
    scores = {"a": None, "b": "9", "c": 10, "d": 10}
    kept, _ = curate(
        tmp_path, [{"id": name, "text": "same", "score": s} for name, s in scores.items()], dedup={"keep": keep}
    )
    assert list(kept) == [survivor]


@pytest.mark.parametrize(("unit", "gap"), [("lines", "\n"), ("paragraphs", "\n\n")])
def test_repeats_are_removed_from_later_documents(tmp_path, monkeypatch, unit, gap):
    monkeypatch.setattr(dedup, "GROUP_DOCUMENTS", 2)
    footer = "Subscribe to our newsletter today."
    write_jsonl(tmp_path / "b.jsonl", [gap.join(["Second", footer, "Hi"]), footer])
    records = [gap.join(["First", footer, "Hi", footer]), "Other"]
    kept, stages = curate(tmp_path, records, sources={"web": "[ab].jsonl"}, dedup={unit: True})
    assert list(kept.values()) == [*records, f"Second{gap}Hi"]
    assert stages["dedup"]["stats"]["dropped"] == {"all_repeated": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "fineweb", "languages": ["zh"]}, "made for English"),
        ({"languages": ["english"]}, "no language has the code 'english'"),
        ({"thresholds": {"gopher_few_word": 3}}, "Did you mean 'gopher_few_words'"),
        ({"thresholds": {"gopher_few_words": 3}}, "don't turn on"),
        ({"block": "nowhere.txt"}, "filter.block: There is no file"),
        ({"quality": {"good": "a.jsonl"}}, "either `good` and `bad`"),
        ({"function": "a.jsonl:keep"}, "has no function 'keep'"),
    ],
)
def test_plan_refuses_a_filter_that_cannot_work(tmp_path, settings, message):
    write_jsonl(tmp_path / "a.jsonl", ["text"])
    with pytest.raises(Mistake, match=message):
        pfm_flows.plan(write_recipe(tmp_path, sources={"web": "a.jsonl"}, filter=settings))

import functools
import gzip
import json
import os
import random
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pfm_flows
from pfm_core.errors import Mistake
from pfm_flows.stages import dedup, ingest
from samples import pfm, read_jsonl, states, stories, write_jsonl, write_recipe


def kept(recipe):
    pfm_flows.export(recipe, "dedup", recipe.parent / "kept.jsonl")
    return [(document["id"], document["text"]) for document in read_jsonl(recipe.parent / "kept.jsonl")]


def test_a_new_file_costs_only_itself_and_displaces_nothing(engines, tmp_path):
    write_jsonl(tmp_path / "data/week-2.jsonl", ["shared", "old"])
    recipe = write_recipe(tmp_path, sources={"web": "data"})
    assert states(pfm_flows.run(recipe, until="dedup"))["tokenizer"] == "pending"
    written = {
        path: path.stat().st_ino
        for kind in ("documents", "signals", "signatures")
        for path in (tmp_path / "workspace/pieces" / kind).iterdir()
    }

    write_jsonl(tmp_path / "data/week-1.jsonl", ["new", "shared"])
    assert pfm_flows.run(recipe, until="dedup")["stages"]["ingest"]["reason"] == "the input files changed"
    assert kept(recipe) == [("week-2.jsonl:1", "shared"), ("week-2.jsonl:2", "old"), ("week-1.jsonl:1", "new")]
    assert {path: path.stat().st_ino for path in written} == written


def test_small_pieces_and_many_groups_give_the_same_corpus(engines, tmp_path, monkeypatch):
    results = []
    for name in ("whole", "cut"):
        write_jsonl(tmp_path / name / "a.jsonl", stories(150) + stories(100))
        recipe = write_recipe(tmp_path / name, sources={"web": "a.jsonl"})
        pfm_flows.run(recipe, until="dedup")
        results.append(kept(recipe))
        monkeypatch.setattr(ingest, "SPAN_BYTES", 5000)
        monkeypatch.setattr(dedup, "GROUP_DOCUMENTS", 60)
    assert len(os.listdir(tmp_path / "cut/workspace/pieces/documents")) > 5
    assert results[0] == results[1]
    assert len(results[0]) == 150


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_a_source_on_a_web_server_that_sends_only_whole_files(engines, tmp_path, monkeypatch, name):
    monkeypatch.setattr(ingest, "SPAN_BYTES", 1000)
    texts = [random.Random(seed).randbytes(200_000).hex() for seed in range(30)]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(write_jsonl(tmp_path / "a.jsonl", texts).read_bytes(), 1))
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet")
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            recipe = write_recipe(tmp_path, sources={"web": f"http://127.0.0.1:{site.server_port}/{name}"})
            pfm_flows.run(recipe, until="dedup")
            assert [text for _, text in kept(recipe)] == texts
        finally:
            site.shutdown()


def test_losses_are_reported_loudly(engines, tmp_path):
    write_jsonl(tmp_path / "data/a.jsonl", ["fine", "***", "!!!"])
    (tmp_path / "data/scan.tiff").write_bytes(b"%PDF")
    stages = pfm_flows.run(write_recipe(tmp_path, sources={"web": "data"}), until="filter")["stages"]
    assert "scan.tiff" in stages["ingest"]["stats"]["warnings"][0]
    assert "1 of 3 documents of 'web' (2 as 'no_words')" in stages["filter"]["stats"]["warnings"][0]


@pytest.mark.parametrize(
    ("records", "stage", "message"),
    [
        ([{"body": "x", "url": "y"}], "ingest", "no field 'text' (fields found: body, url)"),
        ([], "ingest", "sources.web is empty"),
        (["***", " "], "filter", "empty after filter: it dropped 1 as 'no_words', 1 as 'empty'"),
        (stories(5), "tokenizer", "tokenizer.vocab_size: 5000 is too large for this corpus"),
    ],
)
def test_a_corpus_that_cannot_work_fails_its_stage(engines, tmp_path, records, stage, message):
    write_jsonl(tmp_path / "a.jsonl", records)
    recipe = write_recipe(tmp_path, sources={"web": "a.jsonl"}, tokenizer={"vocab_size": 5000})
    with pytest.raises(Mistake) as raised:
        pfm_flows.run(recipe)
    assert message in str(raised.value)
    report = pfm_flows.status(recipe)["stages"][stage]
    assert (report["state"], report["reason"]) == ("failed", str(raised.value))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "sources.web=nowhere"], "nowhere does not exist"),
        (["--set", "tokenizer.vocab=300"], "Did you mean 'vocab_size'?"),
        (["--set", "finetune.a={task: classify, train: a.jsonl}"], "no column 'label' (columns found: text)"),
        (["--set", "evaluate.a={task: perplexity, data: b.txt}"], "evaluate.a.data: There is no file"),
        (["--until", "dedupe"], "Did you mean 'dedup'?"),
        (["--only", "shard"], "shard needs dedup"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, arguments, message):
    write_jsonl(tmp_path / "a.jsonl", ["text"])
    done = pfm("run", write_recipe(tmp_path, sources={"web": "a.jsonl"}), "--json", *arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr
    assert message in json.loads(done.stdout)["error"]
    assert not (tmp_path / "workspace").exists()


def test_plan_shows_what_is_chosen(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", stories(500))
    recipe = write_recipe(tmp_path, sources={"web": "a.jsonl"})
    chosen = json.loads(pfm("plan", recipe, "--json").stdout)["stages"]["pretrain"]["settings"]
    assert chosen["model"]["family"] == "qwen3"
    assert 3.9 < chosen["epochs"]["web"] <= 4
    assert "has not run yet" in pfm("status", recipe).stdout


def test_init_overwrites_nothing(tmp_path):
    assert pfm("init", "documents", cwd=tmp_path).returncode == 0
    again = pfm("init", cwd=tmp_path)
    assert (again.returncode, "already exists" in again.stderr) == (2, True)

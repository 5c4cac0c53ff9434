import gzip
import inspect
import itertools
import json
import random

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pfm_core.corpus.filters import verdicts as filtering
from pfm_core.corpus.filters.junk import measure
from pfm_core.corpus.settings import Dedup, Filter
from pfm_core.corpus.signatures import sign
from pfm_core.pieces import Store
from samples import curated, stories


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "store"))


def filtered(store, texts, preset="standard"):
    receipt = filtering.judge(
        store,
        [store.put("signals", pa.table(measure(pa.table({"text": texts}))))],
        Filter(preset=preset).thresholds_in_force,
    )
    return store.column(receipt["verdicts"], "reason").to_pylist()


def verdicts(store, pieces, column="reason"):
    return [value for piece in pieces for value in store.column(piece.verdicts, column).to_pylist()]


def words(seed, count=300):
    rng = random.Random(seed)
    return [f"w{rng.randrange(10**6)}" for _ in range(count)]


def test_standard_drops_only_junk(store):
    good = ["ok", "42", "猫が好きです。", "สวัสดีครับ", "नमस्ते दुनिया", inspect.getsource(random), "x = [a[i] for i in b]"]
    junk = {" \n\u200b": "empty", "a\0\1\2\ufffd": "garbled", "-=-=- ***": "no_words", "buy now " * 200: "repetitive"}
    assert filtered(store, [*good, *junk]) == [None] * len(good) + list(junk.values())
    assert filtered(store, list(junk), "none") == [None] * len(junk)


def test_standard_keeps_every_language(store, real_data):
    with gzip.open(real_data / "corpus/multilingual/udhr.jsonl.gz") as file:
        texts = [text for line in file if len(text := json.loads(line)["text"]) > 500]
    assert set(filtered(store, texts)) == {None}


@given(st.lists(st.text(st.characters(max_codepoint=0x1FFFF, codec="utf-8", exclude_characters="\u200b\ufeff"))))
def test_kernels_read_utf8_as_python_does(texts):
    signals = pa.table(measure(pa.table({"text": pa.array(texts, pa.string())}))).to_pydict()
    assert signals["bytes"] == [len(text.encode()) for text in texts]
    assert signals["visible"] == [sum(not character.isspace() for character in text) for text in texts]


def test_the_held_out_hash_ignores_case_and_spacing():
    one, same, other = sign(pa.array(["Été, chaud!", " été  CHAUD", "étéc haud"]))["normal"].to_pylist()
    assert one == same != other


def test_the_earliest_copy_survives(store, tmp_path):
    text, han = " ".join(words(0)), "".join(chr(0x4E00 + code) for code in random.Random(0).sample(range(5000), 400))
    parts = [["a + b", text, han], ["a - b", text + " more", "a + b", han[:-3] + "猫", text]]
    pieces = curated(store, tmp_path, parts)
    near, exact = "near_duplicate", "exact_duplicate"
    assert verdicts(store, pieces) == [None, None, None, None, near, exact, near, exact]
    assert verdicts(store, pieces, "survivor_row") == [None, None, None, None, 1, 0, 2, 1]
    assert set(verdicts(store, pieces, "survivor_piece")) == {None, pieces[0].documents}
    assert verdicts(store, curated(store, tmp_path, parts, Dedup(near=False))).count(None) == 6
    assert set(verdicts(store, curated(store, tmp_path, parts, Dedup(exact=False, near=False)))) == {None}


@pytest.mark.parametrize("threshold", [0.6, 0.8])
def test_near_dedup_agrees_with_jaccard(store, tmp_path, threshold):
    pairs = [(words(seed), words(seed)[: 300 - seed] + words(-seed, seed)) for seed in range(1, 150)]
    reasons = verdicts(
        store,
        curated(
            store, tmp_path, [map(" ".join, side) for side in zip(*pairs, strict=True)], Dedup(threshold=threshold)
        ),
    )
    assert set(reasons[: len(pairs)]) == {None}
    for pair, reason in zip(pairs, reasons[len(pairs) :], strict=True):
        one, other = ({tuple(text[start : start + 5]) for start in range(len(text) - 4)} for text in pair)
        if abs((similarity := len(one & other) / len(one | other)) - threshold) > 0.1:
            assert bool(reason) == (similarity > threshold)


def test_verdicts_do_not_depend_on_the_layout(store, tmp_path):
    texts = [f"{story} {ending}" for ending in ("", "", "The end.") for story in stories(60)]
    layouts = [([texts], 1), ([texts[:50], texts[50:51], texts[51:]], 5)]
    one, other = (verdicts(store, curated(store, tmp_path, parts, partitions=count)) for parts, count in layouts)
    assert one == other
    assert one.count("exact_duplicate") == 60


def test_a_later_document_never_displaces_a_kept_one(store, tmp_path):
    base = words(0, 700)
    left, right, bridge = (" ".join(base[start : start + 600]) for start in (0, 100, 50))
    assert verdicts(store, curated(store, tmp_path, [[left, right], [bridge]])) == [None, None, "near_duplicate"]


def test_near_duplicates_of_held_out_text_are_not_trained_on(store, tmp_path):
    twins = [[" ".join(words(seed) + ending) for seed in range(40)] for ending in ([], ["more"])]
    splits = verdicts(store, curated(store, tmp_path, twins, Dedup(near=False), limit=2**64 // 4), "split")
    fates = {frozenset(pair) for pair in zip(splits[:40], splits[40:], strict=True)}
    assert {frozenset(["held_out", "withheld"]), frozenset(["train"])} <= fates
    assert not any("train" in fate and len(fate) > 1 for fate in fates)


def test_many_copies(store, tmp_path):
    [piece] = curated(store, tmp_path, [itertools.repeat(" ".join(words(0, 12)), 50_000)])
    assert piece.kept == 1

"""Filling masks, vectors, attention maps and the tasks built on them, against `transformers` and gensim."""

import gzip
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from gensim.models import KeyedVectors

import pfm_core
from core.families import SHAPES, blueprint_of, exported, randomised
from pfm_core.errors import Mistake
from pfm_core.inference.attention_maps import attention_maps
from pfm_core.inference.masks import fill, pseudo_surprise
from pfm_core.inference.vector_files import vector_writer
from pfm_core.inference.vectors import text_vectors, word_vectors
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.folder import save_model
from pfm_core.models.settings import Shape
from pfm_core.tasks.evaluation import evaluate
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.settings import Evaluate
from pfm_tokenizers import train_tokenizer
from samples import read_jsonl, stories

TEXT = "The warm mill greets a pilot. The cold otter hides a violin."


def model_of(name):
    return randomised(blueprint_of(name)).build()


@pytest.mark.parametrize("name", ["bert", "roberta", "albert", "modernbert"])
def test_fill_equals_the_pipeline(name, tmp_path):
    exported(model := model_of(name), tmp_path)
    pipeline = transformers.pipeline("fill-mask", str(tmp_path), top_k=100)
    answers = pipeline(f"The {pipeline.tokenizer.mask_token} mill greets a {pipeline.tokenizer.mask_token}.")
    for ours, theirs in zip(fill(model, "The [MASK] mill greets a <mask>.")["masks"], answers, strict=True):
        expected = [each["score"] for each in theirs if each["token"] < model.tokenizer.vocab_size][:5]
        assert [each["probability"] for each in ours] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["xlnet", "t5", "bart"])
def test_other_denoisers_fill_gaps_too(name):
    assert "[MASK]" not in (text := fill(model_of(name), "The [MASK] mill.")["text"])
    assert name == "bart" or (text.startswith("The ") and text.endswith(" mill."))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("gpt1", "A [MASK]", "causal"),
        ("electra", "A [MASK]", "replaced"),
        ("bert", "A", "no gap"),
        ("bert", "[MASK] " * 50, "at most 48"),
    ],
)
def test_what_cannot_be_filled_is_refused(name, text, message):
    with pytest.raises(Mistake, match=message):
        fill(model_of(name), text)


@pytest.mark.parametrize("name", ["bert", "xlnet"])
@torch.no_grad()
def test_pseudo_likelihood_equals_hiding_each_token_in_transformers(name, tmp_path):
    theirs, texts, expected = (
        exported(model := model_of(name), tmp_path),
        ["The warm mill.", "", "The cold otter hides"],
        [],
    )
    for inputs in (transformers.AutoTokenizer.from_pretrained(tmp_path)(text, return_tensors="pt") for text in texts):
        ids, nats = inputs.pop("input_ids"), 0
        for at in np.flatnonzero(~np.isin(ids[0], list(model.tokenizer.specials.values()))):
            here = (torch.arange(ids.shape[1]) == at)[None]
            hiding = {"perm_mask": here[None].expand(1, ids.shape[1], -1).float(), "target_mapping": here[None].float()}
            logits = theirs(
                ids.masked_fill(here, model.tokenizer.mask_id), **inputs, **hiding if name == "xlnet" else {}
            )[0]
            nats -= logits[0, at * (name == "bert")].log_softmax(0)[ids[0, at]].item()
        expected.append(nats)
    assert pseudo_surprise(model, texts)[0] == pytest.approx(expected, rel=1e-4)
    long = stories(3)
    assert pseudo_surprise(model, long, stride=7)[1] == sum(len(model.tokenizer.encode(text)) for text in long)


@pytest.mark.parametrize("name", ["qwen3", "bert", "modernbert", "t5"])
@torch.no_grad()
def test_attention_maps_and_text_vectors_equal_those_of_transformers(name, tmp_path):
    theirs = exported(model := model_of(name), tmp_path)
    theirs.set_attn_implementation("eager")
    reader = theirs.encoder if name == "t5" else theirs.base_model
    reader.set_attn_implementation("eager")
    output = reader(torch.tensor(model.inputs([TEXT])), output_attentions=True)
    np.testing.assert_allclose(attention_maps(model, TEXT)[1], torch.cat(output.attentions), atol=1e-5)
    np.testing.assert_allclose(text_vectors(model, ["A", TEXT, TEXT * 2])[1], output[0][0].mean(0), atol=1e-5)


@pytest.mark.parametrize("name", SHAPES)
def test_every_family_has_vectors_and_attention_that_sums_to_one(name):
    model, texts = model_of(name), [TEXT, "", "A mill", TEXT * 9]
    np.testing.assert_allclose(
        text_vectors(model, texts), [text_vectors(model, [text])[0] for text in texts], atol=1e-4
    )
    words, vectors = word_vectors(model)
    assert len(set(words)) == len(vectors) > 10
    if model.architecture.attends:
        tokens, weights = attention_maps(model, TEXT)
        assert weights.shape == (2, 4, len(tokens), len(tokens))
        np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-5)
        assert np.triu(weights, 1).any() == (model.architecture.output != "next")


def test_vector_files_are_read_by_gensim_and_pyarrow(tmp_path):
    words, vectors = ["the", "猫", '"', "new_york"], np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    for name in ("v.txt", "v.bin", "v.parquet", "v.jsonl"):
        vector_writer(str(tmp_path / name), of_words=True)(words, vectors)
    for name in ("v.txt", "v.bin"):
        theirs = KeyedVectors.load_word2vec_format(tmp_path / name, binary=name == "v.bin")
        assert (theirs.index_to_key, theirs.vectors.tolist()) == (words, vectors.tolist())
    for rows in (pq.read_table(tmp_path / "v.parquet").to_pylist(), read_jsonl(tmp_path / "v.jsonl")):
        assert [row["text"] for row in rows] == words
        assert np.array_equal(np.array([row["vector"] for row in rows], np.float32), vectors)
    with pytest.raises(Mistake, match=r"\.npy"):
        vector_writer("v.bin", of_words=False)


def test_word_tasks_equal_gensims(real_data, tmp_path):
    """The vectors are made so that about half of the analogies hold."""
    files = {
        name: real_data / f"tasks/words/{name}.gz"
        for name in ("questions-words.txt", "wordsim353.tsv", "simlex999.txt")
    }
    lines = [line for file in files.values() for line in gzip.decompress(file.read_bytes()).decode().splitlines()]
    tokenizer = train_tokenizer(lines, 1500, "word", "words")
    model = randomised(Blueprint.new(Shape(family="glove", width=16).architecture("1m", 1500), tokenizer, 0)).build()
    vectors = model.embedding.weight.data
    for left, right in sorted({tuple(line.split()[:2]) for line in lines[1:9000] if line[0] != ":"}):
        vectors[tokenizer.encode(right)] = (
            0.5 * vectors[tokenizer.encode(right)] + vectors[tokenizer.encode(left)] + 0.1
        )
    save_model(model, str(tmp_path))
    vector_writer(str(tmp_path / "v.bin"), of_words=True)(*word_vectors(pfm_core.load(tmp_path)))
    theirs = KeyedVectors.load_word2vec_format(tmp_path / "v.bin", binary=True)

    def ours(task, name):
        [result] = evaluate([str(tmp_path)], Evaluate(task=task, data=str(files[name])))
        return {key: result.stats()[key] for key in ("examples", "metrics")}

    analogies = ours("analogy", "questions-words.txt")
    assert analogies["examples"] == 19544
    assert 0.1 < analogies["metrics"]["accuracy"] < 0.9
    assert analogies["metrics"]["accuracy"] == pytest.approx(
        theirs.evaluate_word_analogies(files["questions-words.txt"])[0], abs=2e-3
    )
    for name, count in (("wordsim353.tsv", 353), ("simlex999.txt", 999)):
        pearson, spearman, unknown = theirs.evaluate_word_pairs(files[name])
        metrics = {"spearman": spearman[0], "pearson": pearson[0], "coverage": 1 - unknown / 100}
        assert ours("word-similarity", name) == {"examples": count, "metrics": pytest.approx(metrics, abs=1e-3)}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "# pairs\ncat dog 7.5\n\nNew_York city 6\n"),
        ("p.csv", "\ufeffSimilarity,,\r\nWord 1,Word 2,Human (mean)\r\ncat,dog,7.5\r\n,,\r\nNew_York,city,6\r\n"),
        ("p.CSV", 'cat;dog;"7.5"\nNew_York;city;6\n'),
        (
            "p.jsonl",
            "\n".join(
                json.dumps(dict(zip(["word1", "word2", "score"], row, strict=True)))
                for row in (["cat", "dog", 7.5], ["New_York", "city", 6])
            ),
        ),
    ],
)
def test_word_pairs_are_read_as_people_save_them(tmp_path, name, content):
    (file := tmp_path / name).write_text(content)
    found = read_examples(str(file), Evaluate(task="word-similarity", data=str(file))).columns
    assert found == {"word1": ["cat", "New_York"], "word2": ["dog", "city"], "score": [7.5, 6]}


def test_a_bad_line_of_words_is_named(tmp_path):
    (file := tmp_path / "a.txt").write_text(": section\ne f g h\na b c\n")
    with pytest.raises(Mistake, match=r"a\.txt:3: a line should have 4 fields"):
        read_examples(str(file), Evaluate(task="analogy", data=str(file)))

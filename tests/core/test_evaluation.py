"""The tasks that ask a language model for likelihoods, against `transformers`."""

import math

import pytest
import torch

from core.families import blueprint_of, exported, randomised
from pfm_core.inference import scoring
from pfm_core.tasks.evaluation import evaluate
from pfm_core.tasks.settings import Evaluate
from samples import stories, write_jsonl


def scored(folder, name, data, **settings):
    theirs = exported(model := randomised(blueprint_of(name)).build(), folder / "model")
    return model, theirs, evaluate([str(folder / "model")], Evaluate(data=str(data), **settings))[0]


def log_likelihood(theirs, ids, labels):
    mean = theirs(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
    return -mean * (len(labels) - (not theirs.config.is_encoder_decoder))


def test_minimal_pairs_compare_whole_sentences(tmp_path):
    pairs = [{"good": "The mill wakes.", "bad": "The mill wake."}, {"good": "A warm otter", "bad": "A"}]
    model, theirs, ours = scored(tmp_path, "gpt2", write_jsonl(tmp_path / "a.jsonl", pairs), task="minimal-pairs")
    for pair, found in zip(pairs, ours.predictions, strict=True):
        texts = ([model.tokenizer.bos_id, *model.tokenizer.encode(text)] for text in pair.values())
        good, bad = (log_likelihood(theirs, ids, ids) for ids in texts)
        assert found["log_likelihoods"] == pytest.approx([good, bad], rel=1e-4)
        assert found["prediction"] == ("good" if good > bad else "bad")


def test_an_encoder_decoder_chooses_by_likelihood(tmp_path):
    question = {"prompt": "The otter is", "choices": ["warm", "a cold pilot"], "answer": 0}
    model, theirs, ours = scored(tmp_path, "t5", write_jsonl(tmp_path / "a.jsonl", [question]), task="choice")
    [source], endings = model.inputs([question["prompt"]]), model.encode([" warm", " a cold pilot"])
    expected = [log_likelihood(theirs, source, ids) for ids in endings]
    assert ours.predictions[0]["scores"] == pytest.approx(expected, rel=1e-4)


def test_one_long_file_has_perplexities_with_intervals(tmp_path):
    (file := tmp_path / "a.txt").write_text(text := "é " + "\n".join(stories(40)))
    model, _, ours = scored(tmp_path, "qwen3", file, task="perplexity")
    [nats], stats = scoring.token_nats(model, [text], stride=24), ours.stats()
    counts = {"perplexity": len(nats), "word_perplexity": len(text.split()), "byte_perplexity": len(text) + 1}
    expected = {name: math.exp(nats.sum() / count) for name, count in counts.items()}
    assert stats["metrics"] == pytest.approx(
        expected | {"bits_per_byte": math.log2(expected["byte_perplexity"])}, rel=1e-4
    )
    assert all(low < stats["metrics"][name] < high for name, (low, high) in stats["intervals"].items())

"""Shared prefixes and batched writing, against reading each text alone."""

import random

import numpy as np
import pytest
import torch
import transformers

from core.families import SHAPES, blueprint_of, exported, randomised
from pfm_core.errors import Mistake
from pfm_core.inference import generation, prefixes, scoring
from pfm_core.inference.generation import Sampling, generate, sample, text_of
from pfm_core.inference.placement import for_inference
from pfm_core.models import kernels
from pfm_core.shards.packing import Reading, in_line
from samples import stories


def model_of(name):
    return randomised(blueprint_of(name)).build()


def prompts_of(model):
    texts = ["The warm", "The warm mill greets a", "A", "The warm", *(story[:30] for story in stories(4))]
    return list(map(model.tokenizer.encode_prompt, texts))


@pytest.mark.parametrize("name", ["qwen3", "mistral", "gpt2", "transformer-xl"])
@torch.no_grad()
def test_likelihoods_over_shared_prefixes_equal_those_of_each_text(name, monkeypatch):
    monkeypatch.setitem(prefixes._NEW_TOKENS, "cpu", 25)
    model, rng, readings = model_of(name), random.Random(0), []
    for _ in range(60):
        ids = [7] * rng.choice([1, 9]) + rng.choices([3, 4], k=rng.choice([1, 2, 3, 4, 38]))
        readings.append(Reading(ids[:-1], ids[rng.randint(1, len(ids) - 1) :]))
    logs = [model(torch.tensor([each.ids]))[0, -len(each.targets) :].log_softmax(-1) for each in readings]
    for found, each, reading in zip(
        scoring.likelihoods(for_inference(model), readings, alike=True), logs, readings, strict=True
    ):
        np.testing.assert_allclose(found, np.c_[each[range(len(each)), reading.targets], each.amax(-1)], atol=1e-4)


@pytest.mark.parametrize("name", SHAPES)
@torch.no_grad()
def test_a_model_that_is_readied_for_inference_computes_the_same(name):
    ids = torch.tensor((model := model_of(name)).inputs([story * 9 for story in stories(2)]))
    torch.testing.assert_close(model(ids), for_inference(model)(ids), atol=1e-4, rtol=1e-4)


def test_what_texts_share_is_read_once(monkeypatch):
    monkeypatch.setitem(prefixes._NEW_TOKENS, "cpu", 10)
    model, read = model_of("qwen3"), []
    model.embedding.register_forward_hook(lambda module, ids, output: read.append(ids[0].numel()))
    with torch.no_grad():
        list(prefixes.walk(model, [[1] * 30 + [first, 9, second] for first in range(8) for second in range(3)]))
    assert sum(read) == 30 + 8 * 2 + 8 * 3


@pytest.mark.parametrize("name", ["qwen3", "llama", "mistral", "gpt2", "gpt1", "t5", "t5-1.0", "bart"])
def test_a_greedy_batch_equals_transformers_on_each_prompt(name, tmp_path):
    theirs, prompts = exported(model := model_of(name), tmp_path), prompts_of(model)
    options = {"max_new_tokens": 20, "do_sample": False, "forced_eos_token_id": None}
    options["suppress_tokens"] = list(range(model.tokenizer.vocab_size, model.architecture.vocab_size))
    written = sample(for_inference(model), prompts, Sampling(20))
    assert sum(map(len, written)) > 50
    for prompt, ours in zip(prompts, written, strict=True):
        new = theirs.generate(torch.tensor([prompt]), **options)[
            0, 1 if model.architecture.encoder_layers else len(prompt) :
        ]
        assert ours == new.tolist()


@pytest.mark.parametrize("name", ["gpt2", "t5", "nnlm"])
def test_samples_do_not_depend_on_the_batch_even_past_the_context(name, monkeypatch):
    prompts, sampling = prompts_of(model := model_of(name)), Sampling(70, 1.0, stop=["ri", "ar"], seed=3)
    together = sample(model, prompts, sampling, copies=2)
    monkeypatch.setitem(generation._BATCH, "cpu", (1, 1))
    assert together == sample(model, prompts, sampling, copies=2)
    assert together[0] == together[6] != together[1]
    assert len(set(map(len, together))) > 3
    assert not any("ar" in text_of(model, prompts[0], new, sampling.stop) for new in together)


def test_a_model_that_trains_in_bf16_can_write():
    assert len(generate(model_of("qwen3").bfloat16(), "The warm", 10)) > 5


def test_samples_follow_the_models_chances():
    model, prompt = model_of("qwen3"), [5, 6]
    best, tokens = model(torch.tensor([prompt]))[0, -1, : model.tokenizer.vocab_size].detach().topk(3)
    found = [new[0] for new in sample(model, [prompt], Sampling(1, 0.5, top_k=3), copies=1500)]
    assert [found.count(token) / 1500 for token in tokens.tolist()] == pytest.approx((best / 0.5).softmax(0), abs=0.04)


@pytest.mark.parametrize("name", ["qwen3", "transformer-xl"])
def test_generation_is_seeded_and_refuses_too_long_a_prompt(name):
    model = model_of(name)
    assert generate(model, "", 60, seed=1) == generate(model, "", 60, seed=1) != generate(model, "", 60, seed=2)
    with pytest.raises(Mistake, match="at most 48"):
        generate(model, "1 2 3 " * 40)


@torch.no_grad()
def test_a_sliding_window_scores_each_token_once_with_all_the_context_that_fits():
    model, text = model_of("gpt2"), " ".join(stories(4))
    ids = torch.tensor([model.tokenizer.bos_id, *model.tokenizer.encode(text)])
    expected = [-model(ids[None, max(0, at - 48) : at])[0, -1].log_softmax(0)[ids[at]] for at in range(1, len(ids))]
    assert len(ids) > 100
    np.testing.assert_allclose(scoring.token_nats(model, [text], stride=1)[0], expected, atol=1e-4)
    assert [len(each) for each in scoring.token_nats(model, [text, ""], stride=17)] == [len(expected), 0]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (0, 0.3), (5, 0.7), (0, 0)])
def test_top_p_keeps_the_tokens_that_transformers_keeps(top_k, top_p):
    logits = 3 * torch.randn(1, 40, generator=torch.Generator().manual_seed(0))
    kept = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k or 40)(None, logits / 2))
    chosen = generation._choose(logits.expand(5000, -1), Sampling(1, 2, top_k, top_p), np.arange(5000) / 5000)
    np.testing.assert_allclose(np.bincount(chosen, minlength=40) / 5000, kept[0].softmax(0), atol=3e-4)


@pytest.mark.parametrize(("name", "beams"), [("t5", 2), ("t5-1.0", 5), ("bart", 3)])
@torch.no_grad()
def test_beam_search_equals_that_of_transformers(name, beams, tmp_path):
    model, found = model_of(name), []
    for scale in (1, 2.5, -2.5):  # so that some texts end
        model.head.weight[model.tokenizer.eos_id] *= scale
        theirs, prompts = exported(model, tmp_path / str(scale)), prompts_of(model)
        options = {"max_new_tokens": 12, "num_beams": beams, "forced_eos_token_id": None}
        options["suppress_tokens"] = list(range(model.tokenizer.vocab_size, model.architecture.vocab_size))
        found += (written := sample(model, prompts, Sampling(12, beams=beams)))
        assert written == [theirs.generate(torch.tensor([each]), **options)[0, 1:].tolist() for each in prompts]
    assert len(set(map(len, found))) > 1


@pytest.mark.parametrize("name", ["qwen3", "mistral", "gpt2"])
def test_a_line_of_groups_gives_each_reading_its_own_scores_and_reads_a_prompt_once(name, monkeypatch):
    monkeypatch.setattr(kernels, "_CPU_QUERIES", 30)
    model, rng = model_of(name), random.Random(0)
    prompts = [rng.choices(range(99), k=length) for length in (1, 2, 30, 7, 11)]
    replies = [[rng.choices(range(3), k=rng.randint(1, 9)) for _ in range(size)] for size in (2, 3, 2, 1, 4)]
    groups = [[Reading(ids + new[:-1], new) for new in each] for ids, each in zip(prompts, replies, strict=True)]
    expected = scoring.likelihoods(model, [each for group in groups for each in group])
    np.testing.assert_allclose(
        np.concatenate(scoring.token_scores(model, groups)), np.concatenate(expected)[:, :1], atol=1e-4
    )
    assert in_line(groups).ids.size == sum(
        len(ids) - 1 + sum(map(len, each)) for ids, each in zip(prompts, replies, strict=True)
    )

"""A GPU's results against a CPU's. These need neither Ray nor Prefect, and can run side by side."""

import copy

import numpy as np
import pytest
import torch

import pfm_core
from core import (
    chats,
    families,
    finetunes,
    test_alignment_losses,
    test_fast_path,
    test_finetuning,
    test_generation,
    test_training,
)
from core.groups import cut_off, gradients_of, launch, losses, stats
from core.reference import reference
from core.test_fast_path import model  # noqa: F401
from pfm_core.inference import scoring
from pfm_core.inference.generation import Sampling, sample
from pfm_core.inference.placement import for_inference
from pfm_core.models.blueprint import Blueprint
from pfm_core.objectives.pretraining import Pretraining
from pfm_core.shards.packing import Reading
from pfm_core.training.acceleration import use_fp8

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")]


def on_gpu(root, scenarios):
    launch(root, 1, scenarios, DS_ACCELERATOR="cuda")


@pytest.mark.parametrize("zero", range(4))
def test_each_stage_follows_the_reference_and_resumes(tmp_path, zero):
    ours = {name: each for name, each in test_training.SCENARIOS.items() if each["zero"] == zero and name != "deep"}
    on_gpu(tmp_path, {name: {"precision": "fp32"} | each for name, each in ours.items()})
    for name in ours:
        (expected, _, weights), rough = test_training.reference_of(name), "bf16" in name
        assert stats(tmp_path / name)["device"] == "cuda"
        assert losses(tmp_path / name) == pytest.approx(expected, abs=0.05 if rough else 1e-4), name
        found = pfm_core.load(tmp_path / name).state_dict()
        torch.testing.assert_close(found, weights, atol=0.06 if rough else 1e-4, rtol=0)
    cut_off(tmp_path / f"zero{zero}", tmp_path / "moved")
    on_gpu(tmp_path, {"moved": {"zero": (zero + 1) % 4, "precision": "fp32"}})
    assert stats(tmp_path / "moved")["resumed_from_step"] == 6
    assert losses(tmp_path / "moved") == pytest.approx(reference()[0], abs=1e-4)


@pytest.mark.parametrize("part", range(4))
def test_every_family_has_the_gradient_of_a_cpu_and_learns(tmp_path, part):
    names = list(families.SHAPES)[part::4]
    scenarios = {name: {"family": name, "texts": None} for name in names}
    on_gpu(tmp_path, scenarios | {f"{name}-new": each | {"new": True} for name, each in scenarios.items()})
    for name in names:
        objective, weights, schedule = families.training(name, None, new=False)
        objective = Pretraining.of(Blueprint(objective.model, weights).build().train(), objective.series)
        batch = objective.prepare(range(schedule.batch_size))
        sum(total / objective.counts(batch)[term] for term, total in objective(batch).items()).backward()
        expected = {key.removeprefix("model."): each.grad for key, each in objective.named_parameters()}
        found, expected = (
            torch.cat(list(map(torch.flatten, each.values())))
            for each in (gradients_of(tmp_path / name, expected), expected)
        )
        assert (found - expected).norm() < 0.2 * expected.norm(), name
        curve = list(losses(tmp_path / f"{name}-new").values())
        assert np.mean(curve[-5:]) < 0.93 * curve[0], name


def test_a_compiled_run_follows_an_eager_one(tmp_path):
    usual = {"family": "qwen3", "texts": None}
    on_gpu(tmp_path, {"eager": usual, "compiled": usual | {"compile": True, "activation_checkpointing": True}})
    assert stats(tmp_path / "compiled")["compile"]
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "eager"), abs=0.05)


@pytest.mark.parametrize("part", range(3))
def test_finetuning_follows_that_on_a_cpu(tmp_path, part):
    variants = [(name, each) for name, each in test_finetuning.VARIANTS.items() if "teacher" not in each][part::3]
    for _, each in variants:
        finetunes.write_start(tmp_path / each["start"], each["start"])
        finetunes.write_examples(tmp_path / f"{each['task']}.jsonl", each["task"], 320, seed=0)
    launch(tmp_path, 1, {f"{name}-cpu": test_finetuning.SHORT | each for name, each in variants})
    on_gpu(tmp_path, {name: test_finetuning.SHORT | each for name, each in variants})
    for name, _ in variants:
        assert losses(tmp_path / name) == pytest.approx(losses(tmp_path / f"{name}-cpu"), rel=0.1, abs=0.05), name


@pytest.mark.parametrize("reach", [{}, {"window": 9}, {"causal": False}, {"causal": False, "window": 9}])
def test_flash_attention_follows_a_mask(model, reach):  # noqa: F811
    model.architecture = families.replace(model.architecture, **reach)
    loss, gradient = test_fast_path.loss_and_gradient(model)
    test_fast_path.assert_near(test_fast_path.loss_and_gradient(model.cuda().bfloat16()), (loss, gradient.cuda()), 0.03)


def test_fp8_follows_bf16(model):  # noqa: F811
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    expected = test_fast_path.loss_and_gradient(model.cuda().bfloat16())
    use_fp8(model)
    test_fast_path.assert_near(test_fast_path.loss_and_gradient(model), expected, 0.2)


@pytest.mark.parametrize("name", ["qwen3", "mistral", "gpt2", "t5", "bart", "transformer-xl"])
def test_scores_and_samples_are_those_of_a_cpu(name):
    here = test_generation.model_of(name)
    there, prompts = for_inference(copy.deepcopy(here)), test_generation.prompts_of(here)
    assert there.device.type == "cuda"
    for sampling in (Sampling(20), Sampling(20, temperature=1)):
        assert sample(there, prompts, sampling) == sample(here, prompts, sampling)
    readings = [Reading(ids, ids, source=ids * bool(here.architecture.encoder_layers)) for ids in prompts]
    for alike in (False, True):
        found, expected = (np.concatenate(scoring.likelihoods(each, readings, alike=alike)) for each in (there, here))
        np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("task", test_alignment_losses.METHODS)
def test_alignment_in_bf16_has_about_the_gradient_of_the_papers(tmp_path, task):
    finetunes.write_start(tmp_path / "llama", "llama", context=160)
    test_alignment_losses.write_examples(tmp_path)
    scenario = test_alignment_losses.USUAL | test_alignment_losses.METHODS[task] | {"task": task, "zero": 2}
    on_gpu(tmp_path, {f"{task}-gpu": scenario})
    run = test_alignment_losses.Run(tmp_path, task, "gpu")
    run.check(theirs := run.model(chats.WATCHED), getattr(test_alignment_losses, task)(run, theirs), slack=200)

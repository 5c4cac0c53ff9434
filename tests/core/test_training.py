"""The trainer under DeepSpeed, in plain process groups, against a loop without it."""

import itertools

import pytest
import torch

import pfm_core
from core.groups import cut_off, gradients_of, launch, losses, stats
from core.reference import reference

STAGES = range(4)
LAYOUTS = {
    **{f"zero{zero}": {"zero": zero} for zero in STAGES},
    **{f"zero{zero}-accumulating": {"zero": zero, "micro_batch": 1} for zero in STAGES},
    **{f"zero{zero}-offload": {"zero": zero, "micro_batch": 2, "offload": True} for zero in STAGES[1:]},
    **{f"zero{zero}-recomputing": {"zero": zero, "activation_checkpointing": True} for zero in (2, 3)},
    **{f"zero{zero}-untied": {"zero": zero, "model": {"tied": False}} for zero in (1, 3)},
    **{f"zero{zero}-adamw": {"zero": zero, "schedule": {"optimizer": "adamw"}} for zero in (0, 2, 3)},
}
BF16 = {f"bf16-{name}": layout | {"precision": "bf16"} for name, layout in list(LAYOUTS.items())[:11]}
RESUMED = ["zero0", "zero2-accumulating", "zero3", "zero3-offload", "bf16-zero1-accumulating", "bf16-zero3"]
SCENARIOS = LAYOUTS | BF16 | {"deep": {"zero": 3, "model": {"layers": 8}}}
WORLDS = [pytest.param("1", marks=pytest.mark.slow), "2", pytest.param("3", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("runs") / "2").mkdir()
    launch(folder, 2, SCENARIOS)
    for name in RESUMED:
        cut_off(folder / name, folder / f"again-{name}")
    launch(folder, 2, {f"again-{name}": SCENARIOS[name] for name in RESUMED})
    return folder.parent


@pytest.fixture(scope="module")
def any_ranks(two_ranks):
    """`moved-N` resumes under stage N what other ranks began under another."""
    for world, before in ((3, 2), (1, 3)):
        for zero in STAGES:
            cut_off(two_ranks / f"{before}/zero{(zero + 1) % 4}", two_ranks / f"{world}/moved-{zero}")
        launch(two_ranks / str(world), world, SCENARIOS | {f"moved-{zero}": {"zero": zero} for zero in STAGES})
    return two_ranks


@pytest.fixture
def runs(request):
    """A folder for each number of ranks; for a quick test, only that of two."""
    return request.getfixturevalue("any_ranks" if request.node.get_closest_marker("slow") else "two_ranks")


def reference_of(name):
    return reference("adamw" if "adamw" in name else "muon", "untied" not in name)


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_the_reference_gradients_losses_and_weights(runs, world, name):
    folder, (expected, gradients, weights) = runs / world / name, reference_of(name)
    torch.testing.assert_close(gradients_of(folder, gradients), gradients, atol=1e-6, rtol=1e-4)
    assert losses(folder) == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(pfm_core.load(folder).state_dict(), weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize("world", WORLDS)
@pytest.mark.parametrize("name", BF16)
def test_bf16_follows_the_reference(runs, world, name):
    """The embedding is also the head, so a gradient that lost either use would be far off."""
    folder, (expected, gradients, weights) = runs / world / name, reference()
    for parameter, found in gradients_of(folder, gradients).items():
        assert (found - gradients[parameter]).norm() < 0.1 * gradients[parameter].norm(), parameter
    assert losses(folder) == pytest.approx(expected, abs=0.05)
    torch.testing.assert_close(pfm_core.load(folder).state_dict(), weights, atol=0.06, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("world", "zero"), list(itertools.product("13", STAGES)))
def test_a_checkpoint_resumes_with_other_workers_and_another_stage(runs, world, zero):
    folder, (expected, _, weights) = runs / world / f"moved-{zero}", reference()
    assert stats(folder)["resumed_from_step"] == 6
    assert losses(folder) == pytest.approx(expected, abs=1e-5)
    torch.testing.assert_close(pfm_core.load(folder).state_dict(), weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", RESUMED)
def test_resume_in_the_same_layout_is_exact(runs, name):
    first, again = runs / "2" / name, runs / f"2/again-{name}"
    assert stats(again)["resumed_from_step"] == 6
    assert losses(again) == losses(first)
    assert (again / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("rank", range(3))
def test_under_stage_3_a_rank_holds_few_of_the_matrices_at_a_time(runs, rank):
    assert 0 < stats(runs / "3/deep", rank)["gathered"] < 57 / 3


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_compiled_run_gives_the_reference_and_one_without_a_compiler_goes_on(tmp_path):
    scenarios = {"compiled": {"compile": True, "zero": 2, "activation_checkpointing": True}}
    launch(tmp_path, 1, scenarios, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "cache"))
    launch(tmp_path, 1, {"bare": {"compile": True}}, TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "none"), CXX="no-compiler")
    for name in ("compiled", "bare"):
        assert stats(tmp_path / name)["compile"] == (name == "compiled")
        assert losses(tmp_path / name) == pytest.approx(reference()[0], abs=1e-5)

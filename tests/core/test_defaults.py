"""What is chosen where a recipe is silent: budgets, schedules and placement."""

from dataclasses import replace

import pytest

from pfm_core.errors import Mistake
from pfm_core.models.blueprint import parameter_shapes
from pfm_core.models.settings import SIZES, Shape
from pfm_core.training.arrangement import Workload
from pfm_core.training.defaults import epochs_per_source, pretraining_schedule
from pfm_core.training.hardware import Hardware
from pfm_core.training.settings import Pretrain

LAPTOP = Hardware(16 << 30, 8, bf16=False)
H100 = Hardware(2000 << 30, 128, True, 8, "NVIDIA H100 80GB HBM3", 80 << 30, True)
SIZES_OF_SOURCES, WEIGHTS = {"large": 900_000, "small": 100_000}, {"large": 1, "small": 3}


def schedule_of(size="5m", sizes=None, **settings):
    architecture = Shape().architecture(size, 32768)
    return pretraining_schedule(Pretrain(**settings), architecture, sizes or {"large": 10**13, "small": 10**9}, WEIGHTS)


def arranged(size, hardware, workers=1, **placement):
    architecture = Shape().architecture(size, 32768)
    context, local = architecture.context, min(workers, 8)
    workload = Workload(architecture, schedule_of(size)[0], context, context, hardware, workers, local)
    return workload.arrange(Pretrain(**placement))


@pytest.mark.parametrize("phases", [[], [{"after": "50%", "weights": {"small": 30}}]])
def test_a_default_budget_repeats_no_source_more_than_four_times(phases):
    schedule, by_place = schedule_of(sizes=SIZES_OF_SOURCES, phases=phases)
    by_token = {512 * place: weights for place, weights in by_place.items()}
    epochs = epochs_per_source(schedule.steps * schedule.batch_size * 512, SIZES_OF_SOURCES, by_token)
    assert 3.9 < epochs["small"] <= 4.02
    assert phases or epochs["large"] == pytest.approx(epochs["small"] / 3)


def test_a_phase_begins_at_a_share_or_a_count_of_tokens():
    phases = [{"after": "20480", "weights": {"small": 0}}, {"after": 0.75, "weights": {"large": 2}}]
    schedule, by_place = schedule_of(tokens=102400, batch_tokens=1024, phases=[*phases, {**phases[0], "after": "1B"}])
    assert by_place == {0: WEIGHTS, 40: {"large": 1, "small": 0}, 150: {"large": 2, "small": 3}}
    assert schedule.changes == (21, 76)
    with pytest.raises(Mistake, match="in order"):
        schedule_of(tokens=102400, phases=phases[::-1])


def test_until_the_decay_a_longer_run_is_the_same():
    short, long = (schedule_of(tokens=tokens, batch_tokens=1024)[0] for tokens in ("100k", "1M"))
    assert replace(short, steps=long.steps) == long
    assert 0 < short.stable_until < short.steps
    assert all(short.rate_at(step) == long.rate_at(step) for step in range(1, short.stable_until + 1))
    assert 0 < short.rate_at(short.steps) < 0.05 * short.learning_rate


def test_the_cosine_rises_and_then_falls_to_nothing():
    schedule, _ = schedule_of(tokens="1M", batch_tokens=1024, schedule="cosine", optimizer="adamw", learning_rate=1)
    rates = [schedule.rate_at(step) for step in range(1, schedule.steps + 1)]
    peak = rates.index(1)
    assert rates == sorted(rates[:peak]) + sorted(rates[peak:], reverse=True)
    assert (peak, schedule.stable_until) == (schedule.steps // 20, 0)
    assert (rates[(peak + len(rates)) // 2], rates[-1]) == pytest.approx((0.5, 0), abs=0.01)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_the_count_of_parameters_leaves_out_only_vectors(family):
    architecture = Shape(family=family).architecture("5m", 1000)
    matrices = sum(shape.numel() for shape in parameter_shapes(architecture).values() if len(shape) == 2)
    assert architecture.parameters == matrices


@pytest.mark.parametrize("size", SIZES)
def test_every_size_fits_eight_gpus(size):
    found = arranged(size, H100, workers=8)
    assert (found.precision, found.offload) == ("bf16", False)
    assert 0 <= found.micro_batch * found.micro_batches * 8 - schedule_of(size)[0].batch_size < 8 * found.micro_batches


def test_memory_is_saved_only_where_it_is_short():
    roomy, tight = arranged("125m", H100), arranged("7b", H100)
    assert (roomy.zero, roomy.offload, roomy.activation_checkpointing) == (0, False, False)
    assert tight.offload
    assert arranged("1b", H100).micro_batch < roomy.micro_batch


def test_a_cpu_gets_bf16_only_with_units_for_it():
    assert arranged("5m", LAPTOP).precision == "fp32"
    assert arranged("5m", replace(LAPTOP, bf16=True)).precision == "bf16"


def test_what_cannot_work_is_refused():
    with pytest.raises(Mistake, match=r"does not fit.* GB of host memory, and has 17.2 GB"):
        arranged("3b", LAPTOP)
    with pytest.raises(Mistake, match=r"GPU memory.*leave out offload"):
        arranged("7b", H100, offload=False)
    with pytest.raises(Mistake, match="fp8 needs a GPU"):
        arranged("5m", LAPTOP, precision="fp8")
    with pytest.raises(ValueError, match="undoes zero: 3"):
        arranged("5m", H100, precision="fp8", zero=3)

import numpy as np
import pytest
from scipy import optimize

from pfm_core.estimates import ScalingLaw, bits_per_byte

LAW, FLOPS = ScalingLaw(1.1, 40, 0.15), np.geomspace(1e10, 1e13, 6)


def test_intervals_cover_the_true_score_and_difference():
    random, hits = np.random.default_rng(0), []
    for _ in range(400):
        sizes, hardness = random.integers(100, 5000, 80), random.normal(0, 0.3, 80)
        worse, better = (sizes * (level + hardness + random.normal(0, 0.02, (4, 1))) for level in (2.1, 2))
        (score, margin), (gap, doubt) = bits_per_byte(worse, sizes), bits_per_byte(worse, sizes, better)
        hits.append([abs(score - 2.1) < margin, abs(gap - 0.1) < doubt, doubt < margin])
    covered, gap_covered, narrower = np.mean(hits, axis=0)
    assert 0.92 < covered < 0.99
    assert 0.92 < gap_covered < 0.995
    assert narrower > 0.95


def test_a_scaling_law_is_the_least_squares_one():
    losses = LAW(FLOPS) + np.random.default_rng(0).normal(0, 0.003, len(FLOPS))
    reference = optimize.curve_fit(lambda flops, *law: ScalingLaw(*law)(flops), FLOPS, losses, (1, 30, 0.1))[0]
    assert ScalingLaw.fit(FLOPS, losses)(1e15) == pytest.approx(ScalingLaw(*reference)(1e15), abs=0.003)
    assert ScalingLaw.fit(FLOPS[:3], losses[:3]).interval(FLOPS[:3], losses[:3], 1e15) is None
    assert ScalingLaw.fit(FLOPS, losses[::-1])(1e15) == pytest.approx(losses.mean()), "growth is not extrapolated"


def test_the_interval_of_a_prediction_mostly_holds():
    random, hits = np.random.default_rng(1), 0
    for _ in range(20):
        losses = LAW(FLOPS) + random.normal(0, 0.005, len(FLOPS))
        low, high = ScalingLaw.fit(FLOPS, losses).interval(FLOPS, losses, 1e14)
        assert high - low < 0.25
        hits += low < LAW(1e14) < high
    assert hits >= 17

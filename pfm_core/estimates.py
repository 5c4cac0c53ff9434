"""Held-out scores with 95% intervals, and scaling laws."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Array = NDArray[Any]

_EXPONENTS = np.geomspace(0.005, 1, 400)
_DRAWS = 1000


def _text_margin(bits: Array, sizes: Array) -> float:
    """Of total bits over total bytes, with the documents as the sample."""
    if (count := len(sizes)) < 2:
        return 0
    residuals = bits - sizes * bits.sum() / sizes.sum()
    return float(stats.t.ppf(0.975, count - 1) * residuals.std(ddof=1) * math.sqrt(count) / sizes.sum())


def _seed_margin(bits: Array, sizes: Array) -> float:
    if (count := len(bits)) < 2:
        return 0
    return float(stats.t.ppf(0.975, count - 1) * stats.sem(bits.sum(axis=1) / sizes.sum()))


def bits_per_byte(bits: Array, sizes: Array, baseline: Array | None = None) -> tuple[float, float]:
    """The score and its margin, or with a `baseline` the difference. `bits` are [seeds, documents].

    A difference is taken document by document, so its margin is free of how much documents differ.
    """
    sides = [bits] if baseline is None else [bits, -baseline]
    mean = np.sum([side.mean(axis=0) for side in sides], axis=0)
    margins = [_text_margin(mean, sizes), *(_seed_margin(side, sizes) for side in sides)]
    return float(mean.sum() / sizes.sum()), math.hypot(*margins)


@dataclass(frozen=True)
class ScalingLaw:
    """loss = floor + scale * flops ** -exponent, as in Henighan et al., 2020."""

    floor: float
    scale: float
    exponent: float

    @staticmethod
    def fit(flops: Array, losses: Array) -> "ScalingLaw":
        """Least squares, which is linear for each exponent. Neither the floor nor the scale is negative."""
        terms = (flops / flops.min()) ** -_EXPONENTS[:, None]  # [exponents, runs]
        centred = terms - terms.mean(axis=1, keepdims=True)
        scales = np.maximum(centred @ losses / (centred**2).sum(axis=1), 0)
        floors = np.maximum(losses.mean() - scales * terms.mean(axis=1), 0)
        scales = np.where(floors > 0, scales, terms @ losses / (terms**2).sum(axis=1))
        best = ((floors[:, None] + scales[:, None] * terms - losses) ** 2).sum(axis=1).argmin()
        exponent = float(_EXPONENTS[best])
        return ScalingLaw(float(floors[best]), float(scales[best] * flops.min() ** exponent), exponent)

    def __call__(self, flops: Any) -> Any:
        return self.floor + self.scale * flops**-self.exponent

    def interval(self, flops: Array, losses: Array, at: float) -> tuple[float, float] | None:
        """For a run of `at` FLOPs, by refitting to runs with as much scatter. Three runs show no scatter."""
        if (freedom := len(losses) - 3) < 1:
            return None
        random = np.random.default_rng(0)
        spreads = np.sqrt(((self(flops) - losses) ** 2).sum() / random.chisquare(freedom, _DRAWS))
        refits = (ScalingLaw.fit(flops, random.normal(self(flops), spread)) for spread in spreads)
        low, high = np.quantile(random.normal([law(at) for law in refits], spreads), [0.025, 0.975])
        return float(low), float(high)

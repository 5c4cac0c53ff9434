"""Metrics that can be taken on any part of the examples, which gives their intervals and paired tests."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pfm_core.shards.packing import Array

_RESAMPLES, _FEW_RESAMPLES = 2000, 300
_DRAWS = 20_000_000  # of units, beyond which few resamples have to do
_TAIL = 0.025  # on either side of an interval
_Z = NormalDist().inv_cdf(1 - _TAIL)


@dataclass(frozen=True)
class Metric:
    """Its units are what is resampled: examples, or stretches of long texts."""

    of: Callable[[Array], float]  # those units
    owners: Array  # each unit's example
    hits: Array | None = None  # if it is the share of the units that are right
    costly: bool = False  # whether a library takes milliseconds for it, whatever the count

    @property
    def value(self) -> float:
        return float(self.of(np.arange(len(self.owners))))

    def on(self, examples: Array) -> "Metric":
        units = np.flatnonzero(np.isin(self.owners, examples))
        hits = None if self.hits is None else self.hits[units]
        return Metric(lambda some: self.of(units[some]), self.owners[units], hits, self.costly)

    def resampled(self) -> Array:
        """The bootstrap (Efron, 1979). Metrics with as many units get the same draws."""
        chance, count = np.random.default_rng(0), len(self.owners)
        resamples = _FEW_RESAMPLES if self.costly else min(_RESAMPLES, max(_FEW_RESAMPLES, _DRAWS // count))
        return np.array([self.of(chance.integers(count, size=count)) for _ in range(resamples)])

    def interval(self) -> list[float] | None:
        """Of 95%. For a share it is Wilson's (1927), which has a width even if all are right."""
        if self.hits is not None:
            count, share = len(self.hits), self.value
            centre, width = share + _Z**2 / count / 2, _Z * math.sqrt((share * (1 - share) + _Z**2 / count / 4) / count)
            return [min(1, max(0, end / (1 + _Z**2 / count))) for end in (centre - width, centre + width)]
        return _middle(self.resampled()) if len(self.owners) > 1 else None


def of_columns(
    function: Callable[..., float], *columns: ArrayLike, owners: ArrayLike | None = None, costly: bool = False
) -> Metric:
    arrays = [np.asarray(column) for column in columns]
    examples = np.arange(len(arrays[0])) if owners is None else np.asarray(owners)
    return Metric(lambda units: function(*(each[units] for each in arrays)), examples, None, costly)


def mean(values: ArrayLike, owners: ArrayLike | None = None) -> Metric:
    metric = of_columns(np.mean, array := np.asarray(values), owners=owners)
    return Metric(metric.of, metric.owners, array if array.dtype == bool else None)


def ratio(counts: ArrayLike, totals: ArrayLike, then: Callable[[float], float] = float, **more: Any) -> Metric:
    """Of their sums."""
    return of_columns(lambda above, below: then(above.sum() / (below.sum() or 1)), counts, totals, **more)


def exponential(nats: float) -> float:
    """Short of infinity, which JSON lacks. A text without spaces has a vast perplexity per word."""
    return math.exp(min(nats, 300))


def correlations(ours: ArrayLike, theirs: ArrayLike, owners: ArrayLike | None = None) -> dict[str, Metric]:
    """0 where one side is constant."""
    from scipy import stats

    def metric(function: Callable[..., Any]) -> Metric:
        return of_columns(
            lambda *pair: all(map(np.ptp, pair)) and function(*pair)[0], ours, theirs, owners=owners, costly=True
        )

    return {"spearman": metric(stats.spearmanr), "pearson": metric(stats.pearsonr)}


def paired(ours: Metric, theirs: Metric) -> dict[str, Any]:
    """How far `ours` is ahead on the examples that both score, and how likely so large a gap is by chance.

    For shares that is McNemar's exact test, and otherwise it comes from the spread of the paired bootstrap.
    """
    ours, theirs = ours.on(theirs.owners), theirs.on(ours.owners)
    if len(ours.owners) < 2:
        return {"difference": None, "interval": None, "p": None}
    gap, gaps = ours.value - theirs.value, ours.resampled() - theirs.resampled()
    p = 2 * NormalDist().cdf(-abs(gap) / gaps.std()) if gaps.std() else float(not gap)
    if ours.hits is not None and theirs.hits is not None and (apart := int((ours.hits != theirs.hits).sum())):
        from scipy.stats import binomtest

        p = binomtest(int((ours.hits > theirs.hits).sum()), apart).pvalue
    return {"difference": gap, "interval": _middle(gaps), "p": float(p)}


def _middle(values: Array) -> list[float]:
    return list(np.quantile(values.astype(float), [_TAIL, 1 - _TAIL]).tolist())

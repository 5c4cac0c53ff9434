"""A sweep's table, scaling laws and plot."""

import io
import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from pfm_core.estimates import ScalingLaw, bits_per_byte
from pfm_core.redaction import redacted
from pfm_flows.monitoring import plots

_SIZES = ("pretrain.model", "pretrain.tokens")  # the keys along which a scaling law is fitted

Variant = dict[str, Any]


@dataclass(frozen=True)
class Trial:
    """A variant's run."""

    variant: Variant
    error: str | None = None
    path: str = ""
    stats: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)  # of the recipe's evaluations
    nats: Sequence[float] = ()  # of each common document


def shown(value: Any) -> str:
    return redacted(value if isinstance(value, str) else json.dumps(value, default=str).replace('"', ""))


def label(variant: Variant, without: tuple[str, ...] = ()) -> str:
    return ", ".join(f"{key}={shown(value)}" for key, value in variant.items() if not key.startswith(without)) or "all"


def _groups(trials: Sequence[Trial], without: tuple[str, ...]) -> dict[str, list[Trial]]:
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(label(trial.variant, without), []).append(trial)
    return groups


def table(trials: Sequence[Trial], sizes: Sequence[int]) -> list[dict[str, Any]]:
    """A row for each variant, with its seeds together, the best first."""
    groups, text = _groups(trials, ("seed",)), np.array(sizes)
    bits = {name: np.array([each.nats for each in group]) / math.log(2) for name, group in groups.items()}
    ranked = sorted(groups, key=lambda name: bits[name].mean())
    rows: list[dict[str, Any]] = []
    for name in ranked:
        group, (score, margin) = groups[name], bits_per_byte(bits[name], text)
        behind, doubt = bits_per_byte(bits[name], text, bits[ranked[0]]) if rows else (0, 0)
        rows.append(
            {"variant": name, "seeds": len(group), "bits_per_byte": score, "margin": margin}
            | {"behind_best": behind, "behind_best_margin": doubt}
            | {key: group[0].stats[key] for key in ("parameters", "tokens", "flops")}
            | {"scores": {key: statistics.fmean(each.scores[key] for each in group) for key in group[0].scores}}
            | {"paths": [each.path for each in group]}
        )
    return rows


def scaling_laws(
    trials: Sequence[Trial], sizes: Sequence[int], target: Callable[[Variant], float] | None
) -> Iterator[dict[str, Any]]:
    """One for each set of at least three sizes that agree in all else. `target` gives the FLOPs to predict for."""
    for name, group in _groups(trials, ("seed", *_SIZES)).items():
        flops = np.array([each.stats["flops"] for each in group], float)
        if len(set(flops)) >= 3:
            losses = np.array([sum(each.nats) for each in group]) / math.log(2) / sum(sizes)
            largest = group[int(flops.argmax())].variant
            law, at = ScalingLaw.fit(flops, losses), float(target(largest) if target else 10 * flops.max())
            prediction = {"flops": at, "bits_per_byte": law(at), "interval": law.interval(flops, losses, at)}
            yield {"variants": name, **asdict(law), "runs": np.c_[flops, losses].tolist(), "prediction": prediction}


def plot(rows: Sequence[dict[str, Any]], laws: Sequence[dict[str, Any]]) -> bytes:
    height = max(2, 0.8 + 0.3 * len(rows))
    with plots.picture(content := io.BytesIO(), *[height, 3.5][: 1 + bool(laws)]) as [ranking, *scaling]:
        behind, margins = ([row[key] for row in rows] for key in ("behind_best", "behind_best_margin"))
        ranking.errorbar(behind, range(len(rows)), xerr=margins, fmt="o", color=plots.INK, capsize=3)
        ranking.set_yticks(range(len(rows)), [row["variant"].replace("pretrain.", "")[-60:] for row in rows])
        ranking.set(
            xlabel=f"bits per byte above the best ({rows[0]['bits_per_byte']:.3f})", ylim=(len(rows) - 0.5, -0.5)
        )
        ranking.axvline(0, color="grey", linewidth=0.5)
        for fitted in laws:
            law, (flops, losses) = (
                ScalingLaw(*(fitted[key] for key in ("floor", "scale", "exponent"))),
                np.array(fitted["runs"]).T,
            )
            at, value = fitted["prediction"]["flops"], fitted["prediction"]["bits_per_byte"]
            [points] = scaling[0].semilogx(flops, losses, "o", label=fitted["variants"])
            along = np.geomspace(min(*flops, at), max(*flops, at))
            scaling[0].plot(along, law(along), "--", at, value, "*", color=points.get_color(), markersize=11)
            scaling[0].plot([at, at], fitted["prediction"]["interval"] or [value, value], color=points.get_color())
            scaling[0].set(xlabel="training FLOPs (the star is predicted)", ylabel="bits per byte")
            scaling[0].xaxis.set(major_formatter="{x:.0e}", minor_formatter="")
        if len(laws) > 1:
            scaling[0].legend()
    return content.getvalue()

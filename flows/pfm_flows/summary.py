"""Results in words: for the terminal, the Prefect UI and the report."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

Report = Mapping[str, Any]  # of one stage

_CAUSES = 6  # named in the funnel
STATE_STYLES = {"ran": "green", "cached": "cyan", "pending": "yellow", "failed": "red"}


def printable(text: str) -> str:
    """Text from data or a model, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


def amount(number: float) -> str:
    for limit, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= 0.9995 * limit:
            return f"{number / limit:.3g}{suffix}"
    return f"{number:.3g}"


def size(number: float) -> str:
    for limit, unit in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")):
        if number >= limit:
            return f"{number / limit:.1f} {unit}"
    return f"{number / 1e3:.1f} kB"


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))


def scores(stats: Mapping[str, Any]) -> str:
    """In one line, with the main score's interval."""
    parts = [f"{name.replace('_', ' ')} {figure(value)}" for name, value in stats["metrics"].items()]
    notes = [f"95%: {interval(ends)}" for ends in list(stats["intervals"].values())[:1] if ends]
    notes += [f"majority class {stats['majority_accuracy']:.3f}"] if "majority_accuracy" in stats else []
    parts[0] += f" ({'; '.join(notes)})" * bool(notes)
    line = f"{', '.join(parts)} on {stats['examples']:,} examples"
    if (against := stats.get("against")) and (main := next(iter(against["metrics"].values())))["interval"]:
        line += f"; {main['difference']:+.3f} against {against['model']} (p = {main['p']:.2g})"
    return "; ".join([line, *caveats(stats)])


def caveats(stats: Mapping[str, Any]) -> list[str]:
    places = {"corpus": "overlap the corpus", "train": "are training examples"}
    counts = {"truncated": stats["truncated"]}
    counts |= {places[key]: each["examples"] for key, each in stats["overlap"].items()}
    return [f"{count:,} {what}" for what, count in counts.items() if count]


def figure(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 1e6 else f"{value:.3g}"


def interval(ends: Sequence[float] | None) -> str:
    return " to ".join(map(figure, ends or ()))


def standing(figures: Mapping[str, Any]) -> str:
    """Of a training run or its latest step. In reinforcement learning the loss says nothing."""
    if "kl" not in figures:
        return f"loss {figures['loss']:.3f}"
    rise = f" from {figures['first_reward']:.3f}" if "first_reward" in figures else ""
    return f"reward {figures['reward']:.3f}{rise}, KL {figures['kl']:.2f}, length {figures['length']:.0f}"


def headline(name: str, report: Report) -> str:
    """A finished stage's main figures."""
    stats = report["stats"]
    if "promoted" in stats:
        return (
            f"promoted as version {stats['version']}"
            if stats["promoted"]
            else f"rejected: {'; '.join(stats['faults'])}"
        )
    if "metrics" in stats:
        return scores(stats)
    if "parameters" in stats:
        parts = [f"{amount(stats['parameters'])} {'parameters' if 'loss' in stats else 'n-grams'}"]
        parts += [f"{amount(stats['tokens'])} tokens"] + ([standing(stats)] if "loss" in stats else [])
        held_out = [f"{term.replace('_', ' ')} {loss:.3f}" for term, loss in stats.get("held_out", {}).items()]
        held_out += [f"{bits:.3f} bits per byte"] if (bits := stats.get("bits_per_byte")) else []
        if best := stats.get("validation"):
            parts.append(f"validation {best['metric']} {best['score']:.3f} at step {best['step']:,}")
        return ", ".join(parts) + (f", held out {' and '.join(held_out)}" if held_out else "")
    if name == "shard":
        return f"{amount(stats['tokens'])} tokens in {stats['documents_out']:,} documents"
    if "documents_out" in stats:
        line = f"{stats['documents_out']:,} of {stats['documents_in']:,} documents, {size(stats['bytes'])}"
        return line + "".join(f"; {hits:,} overlap {task}" for task, hits in stats.get("contaminated_by", {}).items())
    if "vocab_size" in stats:
        ratios = ", ".join(f"{ratio:.2f} in {source}" for source, ratio in stats.get("bytes_per_token", {}).items())
        return f"{stats['vocab_size']:,} tokens" + f"; bytes per token: {ratios}" * bool(ratios)
    return f"taken from {stats['from']}"


def causes(stats: Mapping[str, Any]) -> str:
    """Why a data stage left documents out."""
    ranked = (+Counter({**stats["dropped"], "unreadable": stats["unreadable"]})).most_common()
    listed = [*ranked[:_CAUSES], ("others", sum(count for _, count in ranked[_CAUSES:]))]
    return ", ".join(f"{count:,} {cause.replace('_', ' ')}" for cause, count in listed if count)

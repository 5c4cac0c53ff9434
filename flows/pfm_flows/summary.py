"""Results in words: for the terminal, and a line for each stage in the Prefect UI."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

Report = Mapping[str, Any]  # of one stage

_CAUSES = 6  # named in the funnel
_TIME_UNITS = ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "s"))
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
    parts = [f"{name.replace('_', ' ')} {value:.3f}" for name, value in stats["metrics"].items()]
    if "majority_accuracy" in stats:
        parts[0] += f" (majority class {stats['majority_accuracy']:.3f})"
    return f"{', '.join(parts)} on {stats['examples']:,} examples"


def headline(name: str, report: Report) -> str:
    """A finished stage's main figures."""
    stats = report["stats"]
    if "metrics" in stats:
        return scores(stats)
    if "loss" in stats:
        line = f"{amount(stats['parameters'])} parameters, {amount(stats['tokens'])} tokens, loss {stats['loss']:.3f}"
        return line + (f", held out {bits:.3f} bits per byte" if (bits := stats.get("bits_per_byte")) else "")
    if name == "shard":
        return f"{amount(stats['tokens'])} tokens in {stats['documents_out']:,} documents"
    if "documents_out" in stats:
        line = f"{stats['documents_out']:,} of {stats['documents_in']:,} documents, {size(stats['bytes'])}"
        return line + "".join(f"; {hits:,} overlap {task}" for task, hits in stats.get("contaminated_by", {}).items())
    return f"{stats['vocab_size']:,} tokens" if "vocab_size" in stats else f"taken from {stats['from']}"


def _table(*headers: str) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False, show_header=any(headers))
    for header in headers:
        table.add_column(header, overflow="fold", justify="right" if header in ("in", "out") else "left")
    return table


def _settings(settings: Mapping[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield f"{key}: {{{', '.join(_settings(value))}}}"
        elif key == "bytes_per_worker":
            yield f"memory: about {size(value)} for each worker"
        elif key == "seconds":
            limit, unit = next(pair for pair in _TIME_UNITS if value >= 2 * pair[0] or pair[0] == 1)
            yield f"time: about {math.ceil(value / limit):,} {unit}"
        elif value is not None:
            yield f"{key}: {format(value, {int: ',', float: 'g'}.get(type(value), ''))}"


def stage_table(stages: Mapping[str, Report]) -> RenderableType:
    """What `plan` and `status` print."""
    table = _table("stage", "state", "")
    for name, report in stages.items():
        lines = [Text(printable(headline(name, report) if report["stats"] else report["reason"]))]
        if report.get("settings"):
            lines.append(Text(printable(", ".join(_settings(report["settings"]))), "dim"))
        elif report["stats"]:
            lines.append(Text(f"{duration(report['seconds'])}, {report['path']}", "dim"))
        table.add_row(Text(name, "bold"), Text(report["state"], STATE_STYLES[report["state"]]), Group(*lines))
    return table


def closing_summary(stages: Mapping[str, Report], command: str) -> RenderableType:
    funnel, models = _table("Corpus", "in", "out", "left out"), _table("", "")
    for name, report in stages.items():
        if "documents_in" in (stats := report["stats"]):
            losses = {**stats["dropped"], "unreadable": stats["unreadable"]}
            ranked = (+Counter(losses)).most_common()
            listed = [*ranked[:_CAUSES], ("others", sum(count for _, count in ranked[_CAUSES:]))]
            causes = ", ".join(f"{count:,} {cause.replace('_', ' ')}" for cause, count in listed if count)
            funnel.add_row(Text(name, "bold"), f"{stats['documents_in']:,}", f"{stats['documents_out']:,}", causes)
        elif "loss" in stats or "metrics" in stats:
            models.add_row(Text(name, "bold"), Text(headline(name, report)))
    parts: list[RenderableType] = [part for table in (funnel, models) if table.rows for part in ("", table)]
    if sample := (pretrain := stages["pretrain"])["stats"].get("sample"):
        parts += ["", Text("Sample", "dim"), Text(printable(sample.strip()), "italic")]
    parts.append("")
    if pretrain["stats"]:
        parts.append(Text(f"Model: {pretrain['path']}", overflow="ignore", no_wrap=True))
    return Group(*parts, Text.assemble("See this run in the Prefect UI: ", (f"{command} ui", "bold")))


def fate_summary(fate: Mapping[str, Any]) -> RenderableType:
    """What `why` prints of one document."""
    verdict = f"Kept by {fate['stage']}" if fate["kept"] else f"Dropped by {fate['stage']} as {fate['reason']}"
    if rule := fate.get("rule"):
        verdict += f": {rule['signal']} is {fate['signals'][rule['signal']]:.4g}, {rule['drops']} {rule['threshold']:g}"
    elif fate["survivor"] is not None:
        verdict += f"; the survivor is {fate['survivor']}"
    elif fate["split"]:
        verdict += f"; its split is {fate['split']}"
    return Group(
        Text(printable(f"{fate['id']}, of {fate['source']}"), "bold"),
        Text(printable(f"{verdict}."), "green" if fate["kept"] else "red"),
        Text(printable(fate["text"]), "italic"),
        Text(printable(", ".join(_settings(fate["signals"]))), "dim"),
    )

"""A run's figures as tables, which the Prefect UI, the report and the model cards all show."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pfm_flows.pipeline import Step
from pfm_flows.summary import causes, duration, headline, interval

Rows = list[dict[str, str]]
Steps = Mapping[str, Step]


def stages(steps: Steps) -> Rows:
    return [
        {
            "Stage": name,
            "State": step.state,
            "Why": step.reason,
            "Time": duration(step.artifact.seconds) if step.artifact else "",
            "Result": headline(name, step.report()) if step.artifact else "",
        }
        for name, step in steps.items()
    ]


def funnel(steps: Steps) -> Rows:
    counted = {name: stats["sources"] for name, step in steps.items() if "sources" in (stats := step.report()["stats"])}
    return [
        {
            "Source": source,
            "Stage": stage,
            "In": f"{sources[source]['documents_in']:,}",
            "Out": f"{sources[source]['documents_out']:,}",
            "Left out": causes(sources[source]),
        }
        for source in next(iter(counted.values()), ())
        for stage, sources in counted.items()
    ]


def scores(steps: Steps) -> Rows:
    """With production's scores and the conditions, if the models were put up for promotion."""
    verdict = steps["promote"].report()["stats"] if "promote" in steps else {}
    rows = []
    for name, value in scores_of(steps):
        row, both = {"Score": name, "This run": f"{value:.4g}"}, verdict.get("scores", {}).get(name, {})
        evaluation, _, metric = name.partition(".")
        stats = steps[key].report()["stats"] if (key := f"evaluate.{evaluation}") in steps else {}
        row["95% interval"] = interval(stats.get("intervals", {}).get(metric))
        if verdict.get("against"):
            theirs = "" if both.get("production") is None else f"{both['production']:.4g}"
            row |= {
                "This run": f"{both.get('candidate', value):.4g}",
                f"Production (version {verdict['against']})": theirs,
            }
        if verdict.get("conditions"):
            trials = (each for each in verdict["conditions"] if re.match(rf"{re.escape(name)}\b", each["condition"]))
            row["Conditions"] = "; ".join(
                f"{each['condition']}: {'met' if each['met'] else 'NOT MET'}" for each in trials
            )
        rows.append(row)
    return rows


def scores_of(steps: Steps) -> Iterator[tuple[str, Any]]:
    for name, step in steps.items():
        stats = step.report()["stats"]
        metrics = {"bits_per_byte": stats["bits_per_byte"]} if stats.get("bits_per_byte") else stats.get("metrics", {})
        metrics = metrics or {f"held_out_{term}": loss for term, loss in stats.get("held_out", {}).items()}
        yield from ((f"{name.removeprefix('evaluate.')}.{metric}", value) for metric, value in metrics.items())


def markdown(rows: Rows) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *([*map(escaped, row.values())] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def escaped(text: str) -> str:
    """Text that Markdown shows as it is, on one line."""
    return re.sub(r"[\\`*\[\]<>|~&$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", r"\\\g<0>", " ".join(text.split()))


def fenced(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{text}\n{fence}"

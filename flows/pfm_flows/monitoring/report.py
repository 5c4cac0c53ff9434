"""A run's report: one HTML file that needs no other, and runs no script."""

import html
import time
from pathlib import Path
from typing import Any

from pfm_core import storage
from pfm_flows.monitoring import tables
from pfm_flows.monitoring.training import course_of
from pfm_flows.production import Production
from pfm_flows.workspace import stamp


def write_report(production: Production, steps: tables.Steps) -> str:
    import jinja2

    done = {stage: step.artifact for stage, step in steps.items() if step.artifact}
    models = {stage: (step.report()["stats"], course) for stage, step in steps.items() if (course := course_of(step))}
    dropped: list[dict[str, Any]] = [
        {"stage": stage, "source": source, "reason": reason, "documents": documents}
        for stage in ("filter", "dedup")
        if stage in done
        for source, reasons in storage.read_json(f"{done[stage].path}/samples.json").items()
        for reason, documents in reasons.items()
    ]
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text("utf-8"), autoescape=True)
    page = template.render(
        recipe=production.recipe,
        time=time.strftime("%Y-%m-%d %H:%M %Z"),
        production=production.current,
        verdict=done["promote"].stats if "promote" in done else None,
        failures={stage: step.reason for stage, step in steps.items() if step.state == "failed"},
        warnings=[warning for each in done.values() for warning in each.stats.get("warnings", ())],
        stages=tables.stages(steps),
        funnel=tables.funnel(steps),
        scores=tables.scores(steps),
        models=models,
        dropped=dropped,
    )
    storage.write(url := f"{production.workspace.root}/reports/{stamp()}.html", page.encode(errors="replace"))
    return url


def quotes(report: str, ids: set[str]) -> bool:
    """Whether a report shows a sample of any of these documents."""
    shown = (part.partition("</cite>")[0] for part in storage.read(report).decode().split("<cite>")[1:])
    return not ids.isdisjoint(map(html.unescape, shown))

"""What the commands print for people."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from pfm_flows.summary import (
    STATE_STYLES,
    Report,
    amount,
    causes,
    caveats,
    duration,
    figure,
    headline,
    interval,
    printable,
    size,
)

Answer = Mapping[str, Any]  # as under `--json`

_TIME_UNITS = ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "s"))
_LISTED = 12  # steps or ids; `--json` has all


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


def _path(name: str, path: str) -> Text:
    return Text(f"{name}: {path}", overflow="ignore", no_wrap=True)


def stage_table(stages: Mapping[str, Report], production: Answer | None = None) -> RenderableType:
    """What `plan` and `status` print."""
    table = _table("stage", "state", "")
    for name, report in stages.items():
        lines = [Text(printable(headline(name, report) if report["stats"] else report["reason"]))]
        if report.get("settings"):
            lines.append(Text(printable(", ".join(_settings(report["settings"]))), "dim"))
        elif report["stats"]:
            lines.append(Text(f"{duration(report['seconds'])}, {report['path']}", "dim"))
        table.add_row(Text(name, "bold"), Text(report["state"], STATE_STYLES[report["state"]]), Group(*lines))
    if production:
        return Group(
            table, "", _path(f"In production, version {production['version']}", production["models"]["pretrain"])
        )
    return table


def closing_summary(answer: Answer, command: str) -> RenderableType:
    stages = answer["stages"]
    funnel, models = _table("Corpus", "in", "out", "left out"), _table("", "")
    for name, report in stages.items():
        if "documents_in" in (stats := report["stats"]):
            funnel.add_row(
                Text(name, "bold"), f"{stats['documents_in']:,}", f"{stats['documents_out']:,}", causes(stats)
            )
        elif "parameters" in stats or "metrics" in stats:
            models.add_row(Text(name, "bold"), Text(headline(name, report)))
    parts: list[RenderableType] = [part for table in (funnel, models) if table.rows for part in ("", table)]
    if sample := (pretrain := stages["pretrain"])["stats"].get("sample"):
        parts += ["", Text("Sample", "dim"), Text(printable(sample.strip()), "italic")]
    parts.append("")
    if pretrain["stats"]:
        parts.append(_path("Model", pretrain["path"]))
    parts.append(_path("Report", answer["report"]))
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
        *_sightings(fate["models"]),
    )


def _some(things: Sequence[Any]) -> str:
    return ", ".join(map(str, things[:_LISTED])) + (f" and {len(things) - _LISTED:,} more" if things[_LISTED:] else "")


def _sightings(models: Sequence[Answer]) -> Iterator[Text]:
    for model in models:
        ways = [f"in steps {_some(model['steps'])}"] * bool(model["steps"])
        ways += [f"through {model['through']}"] * bool(model["through"])
        alias = f" (in production for {_some(model['production_of'])})" if model["production_of"] else ""
        yield Text.assemble(f"Seen by {model['path']}", (alias, "bold red"), f", {' and '.join(ways)}.")


def trace(answer: Answer) -> RenderableType:
    table = _table("sequence", "source", "id", "tokens", "")
    for each in answer["documents"]:
        cells = (each["sequence"], each["source"], each["id"], each["tokens"], " ".join(each["text"].split())[:80])
        table.add_row(*(Text(printable(str(cell))) for cell in cells))
    note = ", which was left out after a spike" if answer["left_out"] else ""
    return Group(Text(f"Step {answer['step']:,} of {answer['model']}{note}", "bold"), table)


def preview(answer: Answer) -> RenderableType:
    parts: list[Text] = []
    if "objective" in answer:
        parts += [Text(f"Step {answer['step']:,}: {', '.join(_settings(answer['objective']))}", "bold")]
        parts += [part for each in answer["examples"] for part in (Text(), *_example(each))]
    for name, task in answer["tasks"].items():
        parts += [Text()] * bool(parts) + [Text(f"{name}: {task['task']}, {task['count']:,} examples", "bold")]
        parts += [part for each in task["examples"] for part in (Text(), *_task_example(each))]
    return Group(*parts)


def _task_example(example: Answer) -> Iterator[Text]:
    """The tokens that are scored are green."""
    yield Text(f"line {example['line']}" + ", truncated" * example["truncated"], "dim")
    for each in example["sequences"]:
        yield Text.assemble(
            printable(each["input"]), (printable(f"⟦{each['scored']}⟧" * bool(each["scored"])), "green")
        )
    if example["answer"] is not None:
        yield Text(printable(f"→ {example['answer']}"), "green")


def scores(answer: Answer) -> RenderableType:
    against = answer.get("against")
    table = _table("", "score", "95% interval", *(["other's", "difference", "95% interval", "p"] if against else []))
    for name, value in answer["metrics"].items():
        cells = [name, figure(value), interval(answer["intervals"][name])]
        if against and (each := against["metrics"].get(name)) and each["interval"]:
            cells += [
                figure(each["theirs"]),
                f"{each['difference']:+.3f}",
                interval(each["interval"]),
                f"{each['p']:.2g}",
            ]
        table.add_row(*cells)
    majority = [f"majority class {answer['majority_accuracy']:.3f}"] if "majority_accuracy" in answer else []
    return Group(table, Text("; ".join([f"{answer['examples']:,} examples", *majority, *caveats(answer)])))


def _example(example: Answer) -> Iterator[Text]:
    """Where only some tokens have a target, it follows the token that stands in its place."""
    if "output" in example or None not in example["targets"][:-1]:
        yield Text(printable(example["input"]))
        yield Text(printable(f"→ {example.get('output', 'every token is a target')}"), "green")
        return
    text = Text()
    for token, target in zip(example["tokens"], example["targets"], strict=True):
        text.append(printable(token), "red" if target else "")
        text.append(printable(f"→{target.strip()}") if target else "", "green")
    yield text
    if "second_text" in example:
        yield Text(f"→ second text: {example['second_text']}", "green")


def fillings(answer: Answer) -> RenderableType:
    guesses = (", ".join(f"{each['token']} {each['probability']:.1%}" for each in mask) for mask in answer["masks"])
    return Group(Text(printable(answer["text"]), "bold"), *(Text(printable(line)) for line in guesses))


def releases(answer: Answer) -> RenderableType:
    table = _table("version", "", "promoted", "by", "model")
    for each in answer["releases"]:
        alias = Text("production" if each == answer["production"] else "", "green")
        table.add_row(str(each["version"]), alias, each["time"], each["by"], Text(each["models"]["pretrain"]))
    return table if table.rows else Text("Nothing has been promoted yet.")


def sweep(answer: Answer) -> RenderableType:
    scores = list(answer["variants"][0]["scores"])
    table = _table("variant", "seeds", "parameters", "tokens", "bits per byte", "behind the best", *scores)
    for place, row in enumerate(answer["variants"]):
        table.add_row(
            Text(printable(row["variant"]), "bold"),
            *(amount(row[key]) for key in ("seeds", "parameters", "tokens")),
            f"{row['bits_per_byte']:.3f} ± {row['margin']:.3f}",
            f"{row['behind_best']:.3f} ± {row['behind_best_margin']:.3f}" if place else "",
            *(f"{row['scores'][name]:.4g}" if name in row["scores"] else "" for name in scores),
        )
    lines = [f"{variant} failed: {error}" for variant, error in answer["failed"].items()]
    lines.append(f"95% intervals, on the same {answer['documents']:,} held-out documents ({size(answer['bytes'])}).")
    for law in answer["scaling_laws"]:
        guess = law["prediction"]
        span = " ({:.3f} to {:.3f})".format(*guess["interval"]) if guess["interval"] else ""
        formula = "{floor:.3f} + {scale:.3g} / FLOPs^{exponent:.3f}".format(**law)
        outlook = f"{guess['bits_per_byte']:.3f}{span} at {guess['flops']:.2g} FLOPs"
        lines.append(f"Scaling ({law['variants']}): {formula}, which predicts {outlook}.")
    return Group("", table, "", Text(printable("\n".join(lines))), _path("Plot", answer["plot"]))


def purge(answer: Answer) -> RenderableType:
    if not (ids := answer["documents"]):
        return Text("No stored document matches `exclude`.")
    done = Text(printable(f"{'Erased' if answer['erased'] else 'Would erase'} {_some(ids)} ({len(ids):,} in all)."))
    advice = "Those models are unchanged. `on_new_data: retrain` makes one without the documents."
    return Group(done, *_sightings(answer["models"]), advice if answer["models"] else "No stored model has seen them.")


def garbage(answer: Answer) -> RenderableType:
    if answer["busy"] or not answer["paths"]:
        return Text(
            "A run is under way, so nothing can be freed now." if answer["busy"] else "There is nothing to free."
        )
    table = _table("", "")
    for kind, freed in sorted(answer["kinds"].items(), key=lambda pair: -pair[1]):
        table.add_row(Text(kind), size(freed))
    total = size(answer["bytes"])
    return Group(table, f"Freed {total}." if answer["removed"] else f"{total} can be freed. --yes removes it.")


def checks(findings: Sequence[Answer]) -> RenderableType:
    table = _table("", "", "")
    for each in findings:
        style = {"ok": "green", "warning": "yellow", "failed": "red"}[each["state"]]
        table.add_row(Text(each["state"], style), Text(each["check"], "bold"), Text(printable(each["detail"])))
    return table

"""The commands that take a model and a task file."""

import json
import os
import re
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from rich.text import Text

from pfm_core.errors import Mistake
from pfm_flows.cli import displays
from pfm_flows.cli.console import Json, Model, answering, progress_bar, show

if TYPE_CHECKING:
    from pfm_core.tasks.settings import TaskFile

T = TypeVar("T", bound="TaskFile")
app = typer.Typer()

Columns = Annotated[str, typer.Option(help="As in text=sentence,label=1, or with a list choices=[a,b].")]
Header = Annotated[bool | None, typer.Option(help="Whether a CSV or TSV file has a header.")]
Layout = Annotated[str | None, typer.Option(help="A known layout, such as squad or hellaswag.")]
Map = Annotated[str | None, typer.Option("--map", metavar="FILE.PY:NAME", help="Makes examples of the records.")]
MaxTokens = Annotated[int | None, typer.Option(help="The most tokens to write.")]
Stop = Annotated[list[str] | None, typer.Option(help="A text at which writing ends; can be repeated.")]
Beams = Annotated[int | None, typer.Option(min=1, max=64, help="Beam search, for an encoder-decoder.")]
Reward = Annotated[str | None, typer.Option(metavar="MODEL|FILE.PY:NAME", help="What judges the replies.")]


def task_settings(kind: type[T], columns: str, **given: Any) -> T:
    """In `columns`, a comma before `name=` begins the next, and `\\n` in a template is a new line."""
    from pydantic import ValidationError

    from pfm_flows.recipe_file import explain

    def column(text: str) -> Any:
        if "{" in text:
            return text.replace("\\n", "\n")
        if "," in text or text[:1] + text[-1:] == "[]":
            return [column(part.strip()) for part in text.strip("[]").split(",")]
        return int(text) if text.isdecimal() else text

    pairs = [pair.partition("=") for pair in re.split(r",(?= *\w+ *=)", columns.strip(",")) if pair]
    given["columns"] = {role.strip(): column(text) for role, _, text in pairs}
    try:
        return kind.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise Mistake(explain(error, {}, "")) from None


def stops(given: list[str] | None) -> list[str]:
    if "" in (given or ()):
        raise Mistake("--stop needs a text.")
    return [each.replace("\\n", "\n") for each in given or ()]


@app.command("eval")
def evaluate(
    model: Model,
    task: Annotated[str, typer.Option(metavar="KIND", help="Such as classify, choice, tag, generate or perplexity.")],
    data: Annotated[str, typer.Option(metavar="FILE", help="The examples.")],
    columns: Columns = "",
    layout: Layout = None,
    function: Map = None,
    header: Header = None,
    labels: Annotated[str | None, typer.Option(metavar="FILE", help="The answers, if they are kept apart.")] = None,
    limit: Annotated[int | None, typer.Option(help="Scores only the first so many examples.")] = None,
    shots: Annotated[int, typer.Option(help="Solved examples before each prompt.")] = 0,
    shots_from: Annotated[str | None, typer.Option(metavar="FILE", help="Where to draw them from.")] = None,
    max_length: Annotated[int | None, typer.Option(help="The most tokens of a conversation to read.")] = None,
    max_tokens: MaxTokens = None,
    stop: Stop = None,
    extract: Annotated[str | None, typer.Option(metavar="REGEX", help="Finds the answer in a reply.")] = None,
    samples: Annotated[int | None, typer.Option(help="Replies to each prompt, for a majority vote.")] = None,
    temperature: float | None = None,
    beams: Beams = None,
    chat: Annotated[bool | None, typer.Option(help="Whether to ask in the model's chat template.")] = None,
    reward: Reward = None,
    stride: Annotated[int | None, typer.Option(help="Tokens by which perplexity's window slides.")] = None,
    seed: int = 0,
    against: Annotated[str | None, typer.Option(metavar="MODEL", help="Compares with it by a paired test.")] = None,
    predictions: Annotated[str | None, typer.Option(metavar="FILE", help="Writes each example's result.")] = None,
    as_json: Json = False,
) -> None:
    """Score any model on a task file."""
    from pfm_core.tasks import evaluation, prediction_files
    from pfm_core.tasks.settings import Evaluate

    with answering(as_json) as answer:
        file = {"data": data, "layout": layout, "map": function, "header": header, "labels": labels, "limit": limit}
        asking = {"shots": shots, "shots_from": shots_from, "stride": stride, "seed": seed, "extract": extract}
        writing = {"max_tokens": max_tokens, "stop": stops(stop), "samples": samples, "temperature": temperature}
        judging = {"beams": beams, "chat": chat, "reward": reward, "against": against, "max_length": max_length}
        settings = task_settings(Evaluate, columns, task=task, **file, **asking, **writing, **judging)
        if predictions:
            prediction_files.check_destination(predictions, [data, labels, shots_from])
        with progress_bar() as progress:
            ours, *others = evaluation.evaluate([model, *filter(None, [against])], settings, progress)
        if predictions:
            prediction_files.write_predictions(predictions, ours.rows())
        answer |= ours.stats()
        for other in others:
            answer["against"] = {"model": against, "metrics": ours.against(other)}
        show(displays.scores(answer), as_json)


@app.command()
def predict(
    model: Model,
    data: Annotated[str, typer.Argument(metavar="FILE", help="A table, or a .txt file with a text on each line.")],
    output: Annotated[str | None, typer.Option("--output", "-o", help="A .jsonl, .csv or .parquet file.")] = None,
    task: Annotated[str | None, typer.Option(metavar="KIND", help="By default, the model's own.")] = None,
    columns: Columns = "",
    layout: Layout = None,
    function: Map = None,
    header: Header = None,
    max_tokens: MaxTokens = None,
    stop: Stop = None,
    beams: Beams = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Processes; by default several for a large file.")] = None,
    address: Annotated[str, typer.Option(help="Of a Ray cluster, whose nodes must reach the model.")] = "local",
    as_json: Json = False,
) -> None:
    """Label new data. Without --output, print a line of JSON for each example."""
    from pfm_core.models.origin import on_hub, read_architecture
    from pfm_core.tasks import ONLINE, TASKS, prediction_files
    from pfm_core.tasks.settings import Asking
    from pfm_flows import prediction

    with answering(as_json) as answer:
        given = {"layout": layout, "map": function, "header": header, "max_tokens": max_tokens, "stop": stops(stop)}
        settings = task_settings(
            Asking, columns, task=task or prediction.task_for(read_architecture(model)), beams=beams, **given
        )
        if not TASKS[settings.task].trains or settings.task in ONLINE:
            raise Mistake(
                f"{task} needs its answers. `pfm eval --predictions` writes what a model makes of each example."
            )
        if "://" not in model and not on_hub(model):
            model = os.path.abspath(model)  # for the workers
        data = data if "://" in data else os.path.abspath(data)
        rows = prediction.predict(model, data, settings, workers, address)
        if output:
            prediction_files.check_destination(output, [data])
            answer |= {"path": output, "examples": prediction_files.write_predictions(output, rows)}
            show(Text(f"Wrote {answer['examples']:,} predictions to {output}."), as_json)
        elif as_json:
            answer |= {"examples": len(found := list(rows)), "predictions": found}
        else:
            for row in rows:
                print(json.dumps(row))

"""The commands that take a model."""

from typing import Annotated

import typer
from rich.text import Text

from pfm_core.errors import Mistake
from pfm_flows import summary
from pfm_flows.cli.console import Json, Model, answering, show

app = typer.Typer()


@app.command("eval")
def evaluate(
    model: Model,
    task: Annotated[str, typer.Option(metavar="KIND", help="classify or perplexity.")],
    data: Annotated[str, typer.Option(metavar="FILE", help="The examples.")],
    columns: Annotated[str, typer.Option(help="As in text=sentence,label=1.")] = "",
    header: Annotated[bool | None, typer.Option(help="Whether a CSV or TSV file has a header.")] = None,
    as_json: Json = False,
) -> None:
    """Score any model on a task file."""
    from pydantic import ValidationError

    from pfm_core.tasks import evaluation
    from pfm_core.tasks.settings import Evaluate
    from pfm_flows.recipe_file import explain

    with answering(as_json) as answer:
        pairs = [pair.partition("=") for pair in columns.split(",") if pair]
        roles = {role.strip(): int(name) if name.isdecimal() else name for role, _, name in pairs}
        try:
            settings = Evaluate.model_validate({"task": task, "data": data, "columns": roles, "header": header})
        except ValidationError as error:
            raise Mistake(explain(error, {}, "")) from None
        answer |= evaluation.evaluate(model, settings)
        show(Text(summary.scores(answer)), as_json)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")] = "",
    max_tokens: Annotated[int, typer.Option(min=1)] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, typer.Option(min=1)] = 50,
    seed: int = 0,
    as_json: Json = False,
) -> None:
    """Continue a prompt."""
    import torch

    import pfm_core
    from pfm_core.inference import generation

    with answering(as_json) as answer:
        loaded = pfm_core.load(model).to("cuda" if torch.cuda.is_available() else "cpu")
        answer |= {"prompt": prompt, "text": generation.generate(loaded, prompt, max_tokens, temperature, top_k, seed)}
        if not as_json:
            print(summary.printable(prompt + answer["text"]))

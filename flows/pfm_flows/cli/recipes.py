"""The commands that run a recipe, and look at what it made."""

from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from pfm_core.errors import Rejection
from pfm_flows import api
from pfm_flows.cli import displays
from pfm_flows.cli.console import RECIPE, Json, Only, Overrides, RecipeFile, Until, answering, command, show

app = typer.Typer()


@app.command()
def init(
    starter: Annotated[str, typer.Argument(help="demo, documents, web-125m, chat or assistant.")] = "demo",
    folder: Annotated[Path, typer.Argument(help="Where to write recipe.yaml.")] = Path(),
) -> None:
    """Write a commented recipe to start from."""
    from pfm_flows.starters import write_starter

    recipe = write_starter(starter, folder)
    print(f"Wrote {recipe}. See what it will do with `{command()} plan {recipe}`.")


@app.command()
def plan(
    recipe: RecipeFile = RECIPE,
    until: Until = None,
    only: Only = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Show what is cached, what will run and why, and the settings that were chosen."""
    with answering(as_json) as answer:
        answer |= api.plan(recipe, until=until, only=only, overrides=overrides or ())
        if not as_json:
            show(displays.stage_table(answer["stages"]))


@app.command()
def run(
    recipe: RecipeFile = RECIPE,
    until: Until = None,
    only: Only = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run the stages that are out of date."""
    from pfm_flows.flow import execute
    from pfm_flows.runner import Request, Run

    with answering(as_json) as answer:
        current = Run(Request(recipe, overrides or (), until, only))
        try:
            execute(current)
        except KeyboardInterrupt:
            show("Interrupted. The same command continues from what is finished.", on_stderr=True)
            raise
        except Rejection:
            show(displays.closing_summary(current.result(), command()), as_json)
            raise
        finally:
            answer |= current.result()
        show(displays.closing_summary(answer, command()), as_json)


@app.command()
def status(recipe: RecipeFile = RECIPE, overrides: Overrides = None, as_json: Json = False) -> None:
    """Show the state, figures and path of each stage."""
    with answering(as_json) as answer:
        answer |= api.status(recipe, overrides=overrides or ())
        if not as_json:
            show(displays.stage_table(answer["stages"], answer["production"]))


@app.command()
def export(
    recipe: RecipeFile,
    stage: Annotated[
        str, typer.Argument(help="A data stage, tokenizer, pretrain, finetune.NAME or production[.NAME].")
    ],
    destination: Annotated[
        str, typer.Argument(help="A .jsonl or .parquet file for documents, a .gguf file, or a folder.")
    ],
    format: Annotated[str | None, typer.Option(help="gguf for llama.cpp, or peft for a LoRA adapter alone.")] = None,
    quantize: Annotated[str | None, typer.Option(help="For gguf: f16, the default, or q8_0.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write the documents that a data stage kept, or a model's Hugging Face folder."""
    with answering(as_json) as answer:
        api.export(recipe, stage, destination, format=format, quantize=quantize, overrides=overrides or ())
        answer["path"] = destination
        show(Text(f"Wrote {destination}."), as_json)


@app.command()
def why(
    recipe: RecipeFile,
    document: Annotated[str, typer.Argument(metavar="DOC_ID", help="The document's id, or its file:line.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Show a document's signals, its verdict or survivor, and the steps and models that it reached."""
    with answering(as_json) as answer:
        answer |= api.why(recipe, document, overrides=overrides or ())
        for fate in () if as_json else answer["documents"]:
            show(displays.fate_summary(fate))


@app.command()
def trace(
    step: Annotated[int, typer.Option(help="The step, from 1.")],
    recipe: RecipeFile = RECIPE,
    production: Annotated[bool, typer.Option("--production", help="Of the model in production.")] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """List the documents in a step of the pretraining."""
    with answering(as_json) as answer:
        answer |= api.trace(recipe, step, production=production, overrides=overrides or ())
        if not as_json:
            show(displays.trace(answer))


@app.command()
def preview(
    recipe: RecipeFile = RECIPE,
    stage: Annotated[
        str | None, typer.Argument(help="pretrain, finetune.NAME or evaluate.NAME; by default all.")
    ] = None,
    step: Annotated[int, typer.Option(help="The step of the pretraining, from 1.")] = 1,
    examples: Annotated[int, typer.Option(min=1, max=10_000)] = 3,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Show examples as the model will see them, with their targets."""
    with answering(as_json) as answer:
        answer |= api.preview(recipe, stage, step=step, examples=examples, overrides=overrides or ())
        if not as_json:
            show(displays.preview(answer))

"""The `pfm` command. Each subcommand imports what it needs, so that the others start at once."""

import json
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType
from rich.text import Text

from pfm_core.errors import Failure, Mistake
from pfm_flows import api, summary

app = typer.Typer(
    help="From raw data to a pretrained, finetuned and evaluated model, in one recipe.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

RecipeFile = Annotated[Path, typer.Argument(help="The recipe file.")]
Model = Annotated[str, typer.Argument(help="A model's folder, or its name on the hub.")]
Until = Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")]
Only = Annotated[str | None, typer.Option(metavar="STAGE", help="Rerun just this stage, even if it is cached.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="A.B=VALUE", help="Change a setting.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
RECIPE = Path("recipe.yaml")


@contextmanager
def _answer(as_json: bool) -> Iterator[dict[str, Any]]:
    """Under `--json`, print what the block puts in the dictionary, also if it fails."""
    answer: dict[str, Any] = {}
    try:
        yield answer
    except (Failure, OSError, KeyboardInterrupt) as error:
        answer["error"] = str(error) or "Interrupted."
        raise
    finally:
        if as_json:
            print(json.dumps(answer))


def _show(content: RenderableType, on_stderr: bool = False) -> None:
    console = Console(stderr=on_stderr, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a file has no edge at which to break a path
    with console.capture() as shown:
        console.print(content, crop=False)
    print(*(line.rstrip() for line in shown.get().splitlines()), sep="\n", file=console.file)


def _command() -> str:
    """How this user starts pfm, which may be in an environment that isn't active."""
    script = Path(sys.executable).with_name("pfm")
    nearby = script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
    return "pfm" if shutil.which("pfm") else shlex.quote(str(nearby))


@app.command()
def init(
    starter: Annotated[str, typer.Argument(help="demo, documents or web-125m.")] = "demo",
    folder: Annotated[Path, typer.Argument(help="Where to write recipe.yaml.")] = Path(),
) -> None:
    """Write a commented recipe to start from."""
    from pfm_flows.starters import write_starter

    recipe = write_starter(starter, folder)
    print(f"Wrote {recipe}. See what it will do with `{_command()} plan {recipe}`.")


@app.command()
def plan(
    recipe: RecipeFile = RECIPE,
    until: Until = None,
    only: Only = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Show what is cached, what will run and why, and the settings that were chosen."""
    with _answer(as_json) as answer:
        answer |= api.plan(recipe, until=until, only=only, overrides=overrides or ())
        if not as_json:
            _show(summary.stage_table(answer["stages"]))


@app.command()
def run(
    recipe: RecipeFile = RECIPE,
    until: Until = None,
    only: Only = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run the stages that are out of date."""
    from pfm_flows.flow import Run
    from pfm_flows.recipe_file import load_recipe

    with _answer(as_json) as answer:
        current = Run(load_recipe(recipe, overrides or ()), until, only)
        try:
            current.execute()
        except KeyboardInterrupt:
            _show("Interrupted. The same command continues from what is finished.", on_stderr=True)
            raise
        finally:
            answer |= current.result()
        _show(summary.closing_summary(answer["stages"], _command()), as_json)


@app.command()
def status(recipe: RecipeFile = RECIPE, overrides: Overrides = None, as_json: Json = False) -> None:
    """Show the state, figures and path of each stage."""
    with _answer(as_json) as answer:
        answer |= api.status(recipe, overrides=overrides or ())
        if not as_json:
            _show(summary.stage_table(answer["stages"]))


@app.command()
def export(
    recipe: RecipeFile,
    stage: Annotated[str, typer.Argument(help="A data stage, tokenizer, pretrain or finetune.NAME.")],
    destination: Annotated[str, typer.Argument(help="A .jsonl or .parquet file for documents, or a folder.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Write the documents that a data stage kept, or a model's Hugging Face folder."""
    with _answer(as_json) as answer:
        api.export(recipe, stage, destination, overrides=overrides or ())
        answer["path"] = destination
        _show(Text(f"Wrote {destination}."), as_json)


@app.command()
def why(
    recipe: RecipeFile,
    document: Annotated[str, typer.Argument(metavar="DOC_ID", help="The document's id, or its file:line.")],
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Show a document's signals, its verdict and, if it is a duplicate, its survivor."""
    with _answer(as_json) as answer:
        answer |= api.why(recipe, document, overrides=overrides or ())
        for fate in () if as_json else answer["documents"]:
            _show(summary.fate_summary(fate))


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

    with _answer(as_json) as answer:
        pairs = [pair.partition("=") for pair in columns.split(",") if pair]
        roles = {role.strip(): int(name) if name.isdecimal() else name for role, _, name in pairs}
        try:
            settings = Evaluate.model_validate({"task": task, "data": data, "columns": roles, "header": header})
        except ValidationError as error:
            raise Mistake(explain(error, {}, "")) from None
        answer |= evaluation.evaluate(model, settings)
        _show(Text(summary.scores(answer)), as_json)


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

    with _answer(as_json) as answer:
        loaded = pfm_core.load(model).to("cuda" if torch.cuda.is_available() else "cpu")
        answer |= {"prompt": prompt, "text": generation.generate(loaded, prompt, max_tokens, temperature, top_k, seed)}
        if not as_json:
            print(summary.printable(prompt + answer["text"]))


@app.command()
def ui(port: Annotated[int, typer.Option(min=1, max=65535)] = 4200) -> None:
    """Serve the Prefect UI, with the runs made on this machine, until Ctrl-C."""
    from pfm_flows.engines import server

    server.serve_ui(port, lambda url: print(f"The Prefect UI is at {url}. Ctrl-C stops it.", flush=True))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as for Ctrl-C
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except (Failure, OSError) as error:
        message = Text.assemble(("Error: ", "bold red"), summary.printable(str(error)))
        Console(stderr=True, soft_wrap=True).print(message)
        sys.exit(error.exit_status if isinstance(error, Failure) else 1)

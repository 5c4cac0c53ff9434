"""What the commands share: their usual arguments, and how they answer."""

import json
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, RenderableType

from pfm_core.errors import Failure
from pfm_core.redaction import redacted

RecipeFile = Annotated[str, typer.Argument(help="The recipe's file or URL.")]
Model = Annotated[str, typer.Argument(help="A model's folder, or its name on the hub.")]
Until = Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")]
Only = Annotated[str | None, typer.Option(metavar="STAGE", help="Rerun just this stage, even if it is cached.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="A.B=VALUE", help="Change a setting.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
RECIPE = "recipe.yaml"


@contextmanager
def answering(as_json: bool, on_success: bool = True) -> Iterator[dict[str, Any]]:
    """Under `--json`, print what the block puts in the dictionary, also if it fails."""
    answer: dict[str, Any] = {}
    try:
        yield answer
    except (Failure, OSError, KeyboardInterrupt) as error:
        answer["error"] = redacted(str(error)) or "Interrupted."
        raise
    finally:
        if as_json and (on_success or answer):
            print(json.dumps(answer), flush=True)


def show(content: RenderableType, on_stderr: bool = False) -> None:
    console = Console(stderr=on_stderr, highlight=False)
    if not console.is_terminal:
        console.width = 200  # a file has no edge at which to break a path
    with console.capture() as shown:
        console.print(content, crop=False)
    print(*(line.rstrip() for line in shown.get().splitlines()), sep="\n", file=console.file, flush=True)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """On a terminal's stderr, until the block ends."""
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def command() -> str:
    """How this user starts pfm, which may be in an environment that isn't active."""
    script = Path(sys.executable).with_name("pfm")
    nearby = script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
    return "pfm" if shutil.which("pfm") else shlex.quote(str(nearby))

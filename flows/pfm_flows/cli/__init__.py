"""The `pfm` command. Each subcommand imports what it needs, so that the others start at once."""

import gc
import os
import signal
import sys

import typer
from rich.console import Console
from rich.text import Text

from pfm_core.errors import Failure, Rejection
from pfm_core.redaction import redacted
from pfm_flows import summary
from pfm_flows.cli import models, operating, recipes, tasks, writing

app = typer.Typer(
    help="From raw data to a pretrained, finetuned and evaluated model, in one recipe.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (recipes, tasks, writing, models, operating):
    app.add_typer(commands.app)


def main() -> None:
    gc.set_threshold(100_000)  # a short command is mostly imports, which make many objects and little garbage
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as for Ctrl-C
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except (Failure, OSError) as error:
        kind = "Rejected: " if isinstance(error, Rejection) else "Error: "
        message = Text.assemble((kind, "bold red"), summary.printable(redacted(str(error))))
        Console(stderr=True, soft_wrap=True).print(message)
        sys.exit(error.exit_status if isinstance(error, Failure) else 1)
    finally:
        gc.freeze()  # or the exit would go through them all

"""The commands for running a recipe week after week."""

import os
import sys
from typing import Annotated, Any

import typer
from rich.text import Text

from pfm_core.errors import Failure
from pfm_flows import api
from pfm_flows.cli import displays
from pfm_flows.cli.console import RECIPE, Json, Overrides, RecipeFile, answering, show

app = typer.Typer()

Port = Annotated[int, typer.Option(min=1, max=65535, help="Of the Prefect UI.")]


def _where(url: str, ours: bool = True) -> str:
    from pfm_flows.engines import server

    if not ours:
        return f"The Prefect server is at {url}."
    # What is not a terminal is likely to be a log.
    password = server.password() if sys.stdout.isatty() and sys.stderr.isatty() else f"in {server.password_file()}"
    return f"The Prefect UI is at {url} and its password is {password}"


@app.command()
def ui(port: Port = 4200) -> None:
    """Serve the Prefect UI, with the runs made on this machine, until Ctrl-C."""
    from pfm_flows.engines import server

    server.serve_ui(port, lambda url: print(f"{_where(url)}\nCtrl-C stops it.", flush=True))


@app.command()
def schedule(
    recipe: RecipeFile = RECIPE,
    cron: Annotated[str | None, typer.Option(help="When to run, as in '0 3 * * mon'.")] = None,
    interval: Annotated[str | None, typer.Option(help="Or how often, as in 30m, 6h or 7d.")] = None,
    timezone: Annotated[str, typer.Option(help="As in Europe/Paris.")] = "UTC",
    pool: Annotated[str | None, typer.Option(help="Deploy to this work pool and return, instead of serving.")] = None,
    port: Port = 4200,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Serve the recipe's deployments, for runs on a schedule and from the Prefect UI, until Ctrl-C."""
    from pfm_flows import deployments
    from pfm_flows.engines import server

    def announce(ready: dict[str, Any]) -> None:
        with answering(as_json) as answer:
            answer |= ready
            lines = [f"Deployed {', '.join(ready['deployments'])}.", _where(ready["ui"], not server.teams_url())]
            lines.append(f"The workers of '{pool}' run them." if pool else "Serving them until Ctrl-C.")
            show(Text("\n".join(lines), overflow="ignore", no_wrap=True), as_json)

    with answering(as_json, on_success=False):
        deployments.schedule(
            recipe, overrides or (), deployments.Timetable(cron, interval, timezone), pool, port, announce
        )


@app.command()
def promote(
    recipe: RecipeFile = RECIPE,
    rollback: Annotated[bool, typer.Option("--rollback", help="Go back to the models before.")] = False,
    to: Annotated[int | None, typer.Option(metavar="VERSION", help="Go to this version.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Even if the conditions are not met.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Only show the versions.")] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Give the `production` alias to the recipe's models, or roll it back."""
    with answering(as_json) as answer:
        if listing:
            answer |= api.releases(recipe, overrides=overrides or ())
        else:
            answer |= api.promote(recipe, rollback=rollback, to=to, force=force, overrides=overrides or ())
        show(displays.releases(answer), as_json)


@app.command()
def sweep(
    recipe: RecipeFile = RECIPE,
    vary: Annotated[list[str] | None, typer.Option(metavar="A.B=X,Y", help="A setting, and its values.")] = None,
    predict: Annotated[list[str] | None, typer.Option(metavar="A.B=VALUE", help="A larger run to predict.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Run variants of the recipe, and compare them on the same held-out text."""
    with answering(as_json) as answer:
        answer |= api.sweep(recipe, vary or (), predict=predict or (), overrides=overrides or ())
        show(displays.sweep(answer), as_json)


@app.command()
def purge(
    recipe: RecipeFile = RECIPE,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be erased.")] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Erase the documents in `exclude` from the workspace for good, and name the models that saw them."""
    with answering(as_json) as answer:
        answer |= api.purge(recipe, dry_run=dry_run, overrides=overrides or ())
        show(displays.purge(answer), as_json)


@app.command()
def gc(
    recipe: RecipeFile = RECIPE,
    remove: Annotated[bool, typer.Option("--yes", "-y", help="Remove it.")] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Show what can be freed in the workspace."""
    with answering(as_json) as answer:
        answer |= api.gc(recipe, remove=remove, overrides=overrides or ())
        show(displays.garbage(answer), as_json)


@app.command()
def doctor(
    recipe: Annotated[str | None, typer.Argument(help="A recipe, to check its storage and cluster too.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Check versions, GPUs, storage, Prefect and the cluster."""
    with answering(as_json) as answer:
        answer |= api.doctor(recipe or (RECIPE if os.path.exists(RECIPE) else None), overrides=overrides or ())
        show(displays.checks(answer["checks"]), as_json)
        if failed := [each["check"] for each in answer["checks"] if each["state"] == "failed"]:
            raise Failure(f"These checks failed: {', '.join(failed)}.")

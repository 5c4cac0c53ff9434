"""A recipe's Prefect deployments: one for the pipeline, with its schedule, and one for each stage."""

import asyncio
import zoneinfo
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

import pydantic

from pfm_core.errors import Failure, Mistake
from pfm_core.settings import Settings
from pfm_core.training.settings import parse_time
from pfm_flows.engines import server
from pfm_flows.leases import Taken, give_up, recipe_lease
from pfm_flows.monitoring.notifications import check_receiver
from pfm_flows.recipe import Recipe
from pfm_flows.recipe_file import located
from pfm_flows.runner import Request, Run, public

PIPELINE = "pipeline"
_ENTRYPOINT = "pfm_flows.deployed.run_recipe"
_POLL_SECONDS = 3


@dataclass(frozen=True)
class Timetable:
    cron: str | None = None
    interval: str | None = None
    timezone: str | None = None

    def schedules(self) -> list[Any]:
        from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule

        if self.cron and self.interval:
            raise Mistake("Give --cron or --interval, not both.")
        if (zone := self.timezone or "UTC") not in zoneinfo.available_timezones() | {"UTC"}:
            raise Mistake(f"--timezone: there is no zone '{zone}'. Name one such as Europe/Paris.")
        try:
            if self.interval:
                every = parse_time(f"{self.interval}s" if self.interval.isdecimal() else self.interval)
                return [IntervalSchedule(interval=every, timezone=zone)]
            return [CronSchedule(cron=self.cron, timezone=zone)] if self.cron else []
        except pydantic.ValidationError:
            raise Mistake(f"--cron: '{self.cron}' is not five fields such as '0 3 * * mon'.") from None
        except ValueError as error:
            raise Mistake(f"--interval: {error}.") from None


def schedule(
    recipe: str,
    overrides: Sequence[str],
    timetable: Timetable,
    pool: str | None,
    port: int,
    on_ready: Callable[[dict[str, Any]], None],
) -> None:
    """Deploy to a work `pool` and return, or else serve the deployments until interrupted."""
    if any(public(text) != text for text in (recipe, *overrides)):
        raise Mistake("A deployment shows its parameters, and these hold a secret. Put it in the recipe instead.")
    run = Run(Request(located(recipe), list(overrides)))
    server.prepare_client()
    schedules = timetable.schedules()
    if pool and not server.teams_url():
        raise Mistake("--pool needs the address of the pool's server in PREFECT_API_URL.")
    with ExitStack() as stack:
        ui = stack.enter_context(server.lasting_connection(port))
        if pool:
            _check_pool(pool)
        else:
            check_receiver(run.recipe)  # a pool's workers have variables of their own
        deployments = list(_deployments(run, schedules, pool))
        answer = {"deployments": [each.full_name for each in deployments], "ui": ui, "pool": pool}
        if pool:
            _retire_others(run.recipe, [each.apply() for each in deployments])
            on_ready(answer)
            return

        from prefect.runner import Runner

        runner = Runner(run.recipe.name, query_seconds=_POLL_SECONDS, prefetch_seconds=_POLL_SECONDS)
        ours: list[Any] = [runner.add_deployment(each) for each in deployments]
        _retire_others(run.recipe, ours)
        _retry_abandoned(run, ours)
        on_ready(answer)
        with suppress(KeyboardInterrupt):
            asyncio.run(runner.start())


def _deployments(run: Run, schedules: list[Any], pool: str | None) -> Iterator[Any]:
    import prefect
    from prefect.deployments.runner import RunnerDeployment
    from prefect.types.entrypoint import EntrypointType

    for name in [PIPELINE, *run.steps]:
        signature = _pipeline_form() if name == PIPELINE else _stage_form(run.recipe, name)
        parameters = {"recipe": run.request.recipe, "overrides": run.request.overrides}
        deployment = RunnerDeployment.from_flow(
            prefect.flow(name=run.recipe.name)(signature),
            name,
            schedules=schedules if name == PIPELINE else [],
            parameters=parameters if name == PIPELINE else parameters | {"only": name},
            description="Runs what is out of date." if name == PIPELINE else "Reruns this stage, even if it is cached.",
            entrypoint_type=EntrypointType.MODULE_PATH,
            paused=False,
        )
        deployment.entrypoint, deployment.work_pool_name = _ENTRYPOINT, pool
        yield deployment


def _pipeline_form() -> Callable[..., None]:
    """The UI makes a deployment's form from a signature."""

    def form(recipe: str, overrides: list[str] = [], until: str = "") -> None:  # noqa: B006
        """
        Args:
            recipe: The recipe's path or URL.
            overrides: Changes to the recipe, each as for --set: pretrain.tokens=20M
            until: The stage after which to stop.
        """

    return form


def _stage_form(recipe: Recipe, stage: str) -> Callable[..., None]:
    def form(recipe: str, only: str, settings: Any = {}, overrides: list[str] = []) -> None:  # noqa: B006
        """
        Args:
            recipe: The recipe's path or URL.
            only: The stage to rerun.
            settings: For this run alone, as in the recipe. An empty field keeps the recipe's value.
            overrides: Any other changes, each as for --set: seed=1
        """

    kind, _, name = stage.partition(".")
    section = getattr(recipe, kind)[name] if name else getattr(recipe, kind, None)
    fields: dict[str, Any] = {
        key: (str, pydantic.Field("", title=key.removeprefix(f"{stage}."), description=meaning))
        for key, meaning in _fields(stage, section)
    }
    form.__annotations__["settings"] = pydantic.create_model("Settings", **fields)
    return form


def _fields(place: str, section: Any) -> Iterator[tuple[str, str]]:
    """The keys of a section, and what each means. The section's own come before those that it shares with others."""
    known = type(section).model_fields if isinstance(section, Settings) else {}
    for name in sorted(known, key=lambda name: name not in type(section).__annotations__):
        key = f"{place}.{known[name].alias or name}"
        if isinstance(value := getattr(section, name), Settings) and name != "workers":
            yield from _fields(key, value)
        else:
            yield key, " ".join((known[name].description or "").split())


def _check_pool(pool: str) -> None:
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    with get_client(sync_client=True) as client:
        try:
            client.read_work_pool(pool)
        except ObjectNotFound:
            raise Mistake(
                f"--pool: the server has no work pool '{pool}'. A `prefect worker start` makes one."
            ) from None


def _retire_others(recipe: Recipe, ours: list[Any]) -> None:
    """Remove the deployments of stages that the recipe no longer has."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowFilter, FlowFilterName

    with get_client(sync_client=True) as client:
        for each in client.read_deployments(flow_filter=FlowFilter(name=FlowFilterName(any_=[recipe.name]))):
            if each.id not in ours and each.entrypoint == _ENTRYPOINT:
                client.delete_deployment(each.id)


def _retry_abandoned(run: Run, ours: list[UUID]) -> None:
    """A run that died with its machine still counts as running, as nobody was left to say otherwise."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter
    from prefect.states import Crashed

    from pfm_flows.deployed import retry

    wanted = FlowRunFilter.model_validate({"deployment_id": {"any_": ours}, "state": {"type": {"any_": ["RUNNING"]}}})
    with get_client(sync_client=True) as client, suppress(Taken, Failure):
        if abandoned := client.read_flow_runs(flow_run_filter=wanted):
            with recipe_lease(run.workspace, run.recipe.name, give_up):
                for each in abandoned:
                    client.set_flow_run_state(each.id, Crashed(message="Its process is gone."), force=True)
                    retry(each)

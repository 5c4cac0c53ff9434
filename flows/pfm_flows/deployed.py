"""The flow that deployments run, in a process that Prefect starts."""

import logging
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import prefect
from prefect.client.schemas import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import FailedRun
from prefect.states import Completed, Failed, Scheduled

from pfm_core.errors import Failure, Outage
from pfm_flows.flow import run_stages
from pfm_flows.leases import Taken, give_up, lease
from pfm_flows.monitoring.notifications import notify
from pfm_flows.recipe_file import load_recipe
from pfm_flows.runner import Request, Run
from pfm_flows.session import session_for

RETRIES = 3
_AFTER_CRASH, _AFTER_OUTAGE = timedelta(seconds=15), timedelta(minutes=5)  # four times as long for each further retry

# Prefect follows a failed state, whose message says it all, with a traceback of its own engine.
logging.getLogger("prefect.flow_runs").addFilter(
    lambda record: not (record.exc_info and record.exc_info[0] is FailedRun)
)


def retry(flow_run: FlowRun, pause: timedelta = _AFTER_CRASH) -> None:
    """Schedule the run once more. It goes on from what is finished, and from the last checkpoint."""
    count = sum(f"retry {number}" in flow_run.tags for number in range(1, RETRIES + 1))
    if count < RETRIES and flow_run.deployment_id:
        with prefect.get_client(sync_client=True) as client:
            client.create_flow_run_from_deployment(
                flow_run.deployment_id,
                parameters=flow_run.parameters,
                state=Scheduled(scheduled_time=datetime.now(UTC) + pause * 4**count),
                tags=[*flow_run.tags, f"retry {count + 1}"],
                idempotency_key=f"retry-{flow_run.id}",
            )


def _notify(flow_run: FlowRun, message: str) -> None:
    with suppress(Failure):  # the recipe may be what is wrong
        recipe = load_recipe(flow_run.parameters["recipe"], flow_run.parameters.get("overrides") or ())
        notify(recipe, "failed", message, flow_run.id, logging.getLogger("prefect.flow_runs").warning)


def after_crash(flow: Any, flow_run: FlowRun, state: State[Any]) -> None:
    with prefect.get_client(sync_client=True) as client:
        past = client.read_flow_run_states(flow_run.id)
    if not any(each.is_cancelling() or each.is_cancelled() for each in past):
        retry(flow_run)
        _notify(flow_run, f"The run crashed: {state.message}")


@prefect.flow(name="pfm", persist_result=False, on_crashed=[after_crash])
def run_recipe(
    recipe: str,
    overrides: list[str] | None = None,
    settings: dict[str, str | None] | None = None,
    until: str | None = None,
    only: str | None = None,
) -> State[Any]:
    """`settings` are the fields of a stage's form."""
    flow_run = getattr(FlowRunContext.get(), "flow_run")  # noqa: B009 (a flow has a context)
    is_tick = "auto-scheduled" in flow_run.tags
    changes = [*(overrides or ()), *(f"{key}={value}" for key, value in (settings or {}).items() if value)]
    try:
        run = Run(Request(recipe, changes, until or None, only or None, is_tick))
        with session_for(run.recipe) as session, ExitStack() as queue:
            if is_tick:  # one tick waits for the run under way, and does the work of any others
                try:
                    queue.enter_context(lease(run.workspace, f"queue-{run.recipe.name}", give_up))
                except Taken:
                    return Completed(name="Skipped", message="Another scheduled run is already waiting.")
                run.on_turn = queue.close
            ending, error = run_stages(run, session, {}), run.error
    except Failure as failure:
        ending, error = Failed(message=str(failure)), failure
        prefect.get_run_logger().error("%s", failure)
        _notify(flow_run, str(failure))
    if isinstance(error, Outage):
        retry(flow_run, _AFTER_OUTAGE)
    return ending

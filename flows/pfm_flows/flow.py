"""A run as a Prefect flow, with a task for each stage."""

import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pfm_core.errors import Rejection
from pfm_flows.engines import server
from pfm_flows.runner import Run
from pfm_flows.session import Session, session_for
from pfm_flows.summary import headline

if TYPE_CHECKING:
    from prefect import State


def execute(run: Run, session: Session | None = None) -> None:
    """Raises the run's error, if it has one."""
    with ExitStack() as stack:
        current = session or stack.enter_context(session_for(run.recipe))
        current.terminal.begin("starting Prefect")
        is_brief = stack.enter_context(server.connection())
        import prefect

        title = f"{run.recipe.name} {time.strftime('%Y-%m-%d %H:%M:%S')}"

        @prefect.flow(name=run.recipe.name, flow_run_name=title, persist_result=False)
        def pipeline(stages: list[str]) -> "State[Any]":
            states: dict[str, Any] = {}
            with server.awaiting_task_runs(states if is_brief else None):
                return run_stages(run, current, states)

        ending = pipeline(run.pipeline.targets, return_state=True)
    if ending.is_cancelled():
        raise KeyboardInterrupt
    if run.error:
        raise run.error
    ending.result()


def run_stages(run: Run, session: Session, states: dict[str, Any]) -> "State[Any]":
    """The body of a flow, and its final state. Errors end up in `run.error`, so Prefect sees only their message."""
    import prefect
    from prefect.cache_policies import NO_CACHE
    from prefect.states import Cancelled, Completed

    from pfm_flows.monitoring.live import LiveView
    from pfm_flows.monitoring.results import publish_run, publish_stage

    @prefect.task(task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
    def stage(name: str) -> Any:
        with view.stage(name, lambda: run.steps[name]):
            step = run.settle(name)
        outcome = headline(name, step.report()) if step.artifact else step.reason
        if step.state != "failed":
            prefect.get_run_logger().info("%s (%s): %s", step.state, step.reason, outcome)
            session.terminal.finish(name, step.report(), outcome)
        if step.state in ("ran", "failed"):
            publish_stage(run.recipe.name, step)
        names = {"cached": "Cached", "pending": "Held"}
        return failed_state(run) if run.error else Completed(name=names.get(step.state, "Completed"), message=outcome)

    with LiveView(run.recipe, session.terminal) as view:
        try:
            with run.turn(session):
                for name in run.pipeline.targets:
                    before = [states[need] for need in run.pipeline.stages[name].needs if need in states]
                    states[name] = stage.with_options(name=name)(name, wait_for=before, return_state=True)
                    if not run.error:
                        states[name].result()
                    if run.error or run.steps[name].held:
                        break
        except KeyboardInterrupt:
            if not view.cancelled:
                raise
            return Cancelled(message=f"What is finished is kept. To resume: {run.request.command}")
        except Exception as error:
            run.error = session.explained(error)

        if run.did_work:
            publish_run(run)
        if run.error and (run.did_work or not isinstance(run.error, Rejection)):
            view.tell("rejected" if isinstance(run.error, Rejection) else "failed", str(run.error))
            return failed_state(run)
    return Completed(name="Completed" if run.did_work else "Cached", message=f"The report: {run.files['report']}")


def failed_state(run: Run) -> "State[Any]":
    from prefect.states import Failed

    return Failed(name="Rejected" if isinstance(run.error, Rejection) else "Failed", message=str(run.error))

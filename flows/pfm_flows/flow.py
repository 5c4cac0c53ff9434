"""A run of a recipe: a Prefect flow with a task for each stage."""

import time
import traceback
from contextlib import ExitStack, suppress
from typing import Any

from pfm_core import storage
from pfm_core.errors import Failure, Mistake
from pfm_flows.engines import server
from pfm_flows.engines.cluster import Cluster
from pfm_flows.pipeline import Step, artifacts, open_pipeline
from pfm_flows.recipe import Recipe
from pfm_flows.stages.job import Job
from pfm_flows.summary import headline
from pfm_flows.terminal import Terminal
from pfm_flows.workspace import Artifact, new_log


class Run:
    def __init__(self, recipe: Recipe, until: str | None, only: str | None) -> None:
        self.pipeline = open_pipeline(recipe, until, only)
        self.steps = self.pipeline.checked_plan()
        try:
            self.log = new_log(self.pipeline.workspace)
        except OSError as error:
            raise Mistake(f"workspace: cannot write in {recipe.workspace}: {error.strerror}.") from None

    def result(self) -> dict[str, Any]:
        return {"stages": {name: step.report() for name, step in self.steps.items()}, "log": str(self.log)}

    def execute(self) -> None:
        recipe = self.pipeline.recipe
        self.pipeline.listing.record_arrivals(recipe)
        with Terminal(self.log) as self.terminal, ExitStack() as engines:
            try:
                self.terminal.begin("starting Prefect")
                engines.enter_context(server.connection())
                self.cluster = engines.enter_context(Cluster(recipe.cluster.address))
                self._run_flow()
            except Failure:
                raise
            except Exception as error:
                traceback.print_exc()
                last_line = f"{type(error).__name__}: {error}".strip().splitlines()[-1]
                raise Failure(f"{last_line}\nThe details are in {self.log}.") from error
            finally:
                self.terminal.begin("stopping")
        # What we didn't run is up to date again if its inputs came out as before.
        for name in self.steps:
            if name not in self.pipeline.targets:
                self.steps[name] = self.pipeline.assess(name, artifacts(self.steps))

    def _run_flow(self) -> None:
        import prefect
        from prefect.cache_policies import NO_CACHE
        from prefect.states import Completed

        @prefect.task(task_run_name="{name}", cache_policy=NO_CACHE, persist_result=False)
        def stage(name: str) -> Any:
            step = self._settle(name)
            outcome = headline(name, step.report())
            prefect.get_run_logger().info("%s (%s): %s", step.state, step.reason, outcome)
            self.terminal.finish(name, step.report(), outcome)
            return Completed(name="Cached" if step.state == "cached" else "Completed", message=outcome)

        recipe = self.pipeline.recipe
        title = f"{recipe.name} {time.strftime('%Y-%m-%d %H:%M:%S')}"

        @prefect.flow(name=recipe.name, flow_run_name=title, persist_result=False)
        def pipeline(stages: list[str]) -> None:
            states: dict[str, Any] = {}
            with server.awaiting_task_runs(states):
                for name in stages:
                    before = [states[need] for need in self.pipeline.stages[name].needs if need in states]
                    states[name] = stage.with_options(name=name)(name, wait_for=before, return_state=True)
                    states[name].result()

        pipeline(self.pipeline.targets)

    def _settle(self, name: str) -> Step:
        """Find a stage's artifact, or make it."""
        self.terminal.begin(name)
        done, force = artifacts(self.steps), name in self.pipeline.forced
        step = self.pipeline.assess(name, done, force)
        if not step.artifact:
            with self.pipeline.workspace.lease(name, step.key, lambda: self.terminal.note("waiting for another run")):
                step = self.steps[name] = self.pipeline.assess(name, done, force)
                if not step.artifact:
                    self._make(step, force)
        self.steps[name] = step
        return step

    def _make(self, step: Step, force: bool) -> None:
        assert step.attempt, "its inputs are settled"
        folder, started = step.attempt, time.monotonic()
        store = self.pipeline.workspace.store
        job = Job(folder, step.identity, artifacts(self.steps), store, self.cluster, self.terminal, force)
        try:
            storage.remove(f"{folder}/failure.json")
            if step.stage.name == "pretrain":
                self.pipeline.listing.freeze(self.pipeline.recipe)
            output = step.stage.run(job)
        except Exception as error:
            step.state, step.reason = "failed", str(error) or repr(error)
            with suppress(OSError):  # the disk may be what failed
                storage.write_json(f"{folder}/failure.json", step.reason)
            raise
        seconds = time.monotonic() - started
        artifact = Artifact(folder, step.identity, output.digest, output.stats, output.files, seconds, time.time())
        artifact.commit()
        step.state, step.artifact = "ran", artifact
        step.stage.tidy(job)

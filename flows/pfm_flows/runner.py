"""A run of a recipe: find each stage's artifact, or make it."""

import json
import re
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from pfm_core import storage
from pfm_core.errors import Failure, Mistake, Outage, Rejection
from pfm_core.redaction import redacted
from pfm_core.training import history
from pfm_flows.leases import Check, lease, recipe_lease
from pfm_flows.monitoring import cards, plots, report
from pfm_flows.pipeline import Step, artifacts, open_pipeline
from pfm_flows.production import Production, is_model
from pfm_flows.recipe_file import Overrides, assignments, load_recipe
from pfm_flows.session import Session
from pfm_flows.stages.job import Job
from pfm_flows.workspace import Artifact


def public(argument: str) -> str:
    """Without its secrets. All of a webhook's URL is one."""
    return re.sub(r"^\s*notify\s*=.*://.*", "notify=URL", redacted(argument))


@dataclass(frozen=True)
class Request:
    recipe: str
    overrides: Overrides = ()
    until: str | None = None
    only: str | None = None
    scheduled: bool = False

    @property
    def command(self) -> str:
        words = ["pfm", "run", self.recipe]
        words += ["--until", self.until] if self.until else ["--only", self.only] if self.only else []
        for key, value in assignments(self.overrides).items():
            words += ["--set", f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"]
        return shlex.join(map(public, words))


class Run:
    def __init__(self, request: Request) -> None:
        """Raises a `Mistake` for whatever can be seen to be wrong before any work."""
        self.request, self.recipe = request, load_recipe(request.recipe, request.overrides)
        self.files: dict[str, str] = {}  # its log and its report
        self.error: Failure | None = None
        self.on_turn: Callable[[], None] = lambda: None
        self._plan()

    def _plan(self) -> None:
        self.pipeline = open_pipeline(self.recipe, self.request.until, self.request.only)
        self.workspace, self.steps = self.pipeline.workspace, self.pipeline.checked_plan()

    def result(self) -> dict[str, Any]:
        return {"stages": {name: step.report() for name, step in self.steps.items()}, **self.files}

    @property
    def did_work(self) -> bool:
        return any(step.state in ("ran", "failed") for step in self.steps.values())

    @contextmanager
    def turn(self, session: Session) -> Iterator[None]:
        """Stages are settled within this block, in which no other run of the recipe is under way."""
        self.session, self.files["log"] = session, str(session.terminal.log)
        session.terminal.begin("waiting")
        with recipe_lease(self.workspace, self.recipe.name, self._waiting) as self._check_turn:
            self.on_turn()
            self._plan()  # another run or `gc` may have come between
            self.pipeline.listing.record_arrivals(self.recipe)
            try:
                yield
            finally:
                if not isinstance(self.error, Outage):
                    self._conclude()

    def _waiting(self) -> None:
        self.session.terminal.note("for another run to end")

    def settle(self, name: str) -> Step:
        """Find a stage's artifact, or make it. Sets `error` if the run cannot go on."""
        self.session.terminal.begin(name)
        done, force = artifacts(self.steps), name in self.pipeline.forced
        step = self.steps[name]
        try:
            if self.did_work or not step.artifact:
                step = self.steps[name] = self.pipeline.assess(name, done, force)
            if not step.artifact and not step.held:
                with lease(self.workspace, f"{name}-{step.key}", self._waiting) as check:
                    step = self.steps[name] = self.pipeline.assess(name, done, force)
                    if not step.artifact:
                        self._make(step, force, check)
        except Exception as error:
            self._fail(step, self.session.explained(error))
        if step.artifact and step.artifact.stats.get("promoted") is False:
            self.error = Rejection(f"The model was not promoted: {'; '.join(step.artifact.stats['faults'])}.")
        return step

    def _make(self, step: Step, force: bool, check_lease: Check) -> None:
        assert step.attempt, "its inputs are settled"
        folder, started, session = step.attempt, time.monotonic(), self.session
        self._record_uses(begun=self.workspace.folder_of(folder))
        job = Job(
            folder, step.identity, artifacts(self.steps), self.workspace.store, session.cluster, session.terminal, force
        )
        storage.remove(f"{folder}/failure.json")
        output = step.stage.run(job)
        job.sharing.clear()
        if is_model(step.stage.name) and (records := history.logged_steps(folder)):
            storage.write(f"{folder}/{plots.CURVES}", plots.curves(records))
        self._check_turn()
        check_lease()
        seconds = time.monotonic() - started
        artifact = Artifact(folder, step.identity, output.digest, output.stats, output.files, seconds, time.time())
        artifact.commit()
        step.state, step.artifact = "ran", artifact
        step.stage.tidy(job)

    def _fail(self, step: Step, error: Failure) -> None:
        lines, folder = [str(error)], None if isinstance(error, Outage) else step.attempt  # asking again would be slow
        with suppress(Failure, OSError):
            if folder and (saved := history.checkpoints(folder)):
                lines.append(f"The last checkpoint is of step {max(saved):,}, in {saved[max(saved)]}.")
        if not isinstance(error, Mistake):
            lines.append(f"What is finished is kept. To resume: {self.request.command}")
        self.error = type(error)("\n".join(lines))
        if not step.artifact:
            step.state, step.reason = "failed", str(self.error)
            with suppress(Failure, OSError):
                if folder:
                    storage.write_json(f"{folder}/failure.json", step.reason)

    def _record_uses(self, **more: str) -> None:
        folders = {name: self.workspace.folder_of(artifact) for name, artifact in artifacts(self.steps).items()}
        folders |= self.pipeline.borrowed
        usual = self.request.scheduled or not self.request.overrides
        self.workspace.record_uses(self.recipe.name, "usual" if usual else "changed", folders | more)

    def _conclude(self) -> None:
        self.session.terminal.begin("reporting")
        try:
            self._record_uses()
            # What we didn't run is up to date again if its inputs came out as before.
            for name, step in self.steps.items():
                if step.state != "failed" and name not in self.pipeline.targets:
                    self.steps[name] = self.pipeline.assess(name, artifacts(self.steps))
            cards.write_cards(self.recipe, self.steps, self.did_work)
            production = Production.of_recipe(self.recipe)
            self.files["report"] = report.write_report(production, self.steps)
        except Failure as error:
            self.error = self.error or error

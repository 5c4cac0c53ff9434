"""Mirror the terminal in the Prefect UI while a flow runs, and notice when it is cancelled there."""

import contextvars
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self
from uuid import UUID

import prefect
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.runtime import flow_run, task_run

from pfm_flows.monitoring.notifications import notify
from pfm_flows.monitoring.results import artifact_key, course_artifacts
from pfm_flows.monitoring.training import rounds_so_far
from pfm_flows.pipeline import Step
from pfm_flows.recipe import Recipe
from pfm_flows.terminal import Terminal

_LOOK_SECONDS, _LOG_SECONDS, _LONGEST_PAUSE = 4, 15, 30


@dataclass
class _Task:
    name: str
    id: UUID
    logger: Any
    step: Callable[[], Step]
    artifacts: dict[str, UUID] = field(default_factory=dict)  # by key, once it has taken long enough to get any
    began: float = field(default_factory=time.monotonic)
    shown: float = 0
    logged: float = 0


class LiveView:
    """A thread talks to the server, so that a server that is down holds up no work."""

    def __init__(self, recipe: Recipe, terminal: Terminal) -> None:
        self.recipe, self.terminal, self.cancelled = recipe, terminal, False
        self._id, self._logger = UUID(flow_run.id), prefect.get_run_logger()
        self._task: _Task | None = None
        self._finished: list[_Task] = []
        self._in_main_thread = threading.current_thread() is threading.main_thread()  # where signals arrive
        self._over = threading.Event()

    def __enter__(self) -> Self:
        self.terminal.on_warning = self._warn
        # A script's background job ignores SIGINT, by which we pass a cancellation on.
        self._deaf = self._in_main_thread and signal.getsignal(signal.SIGINT) is signal.SIG_IGN
        if self._deaf:
            signal.signal(signal.SIGINT, lambda *given: self.cancelled and signal.default_int_handler(*given))
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=[self._follow], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.terminal.on_warning = lambda text, event: None
        self._over.set()
        if self._deaf:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._thread.join(_LOOK_SECONDS)

    @contextmanager
    def stage(self, name: str, step: Callable[[], Step]) -> Iterator[None]:
        self._task = task = _Task(name, UUID(task_run.id), prefect.get_run_logger(), step)
        try:
            yield
        finally:
            self._task = None
        self._finished.append(task)

    def tell(self, event: str, message: str) -> None:
        self._logger.error("%s", message)
        notify(self.recipe, event, message, self._id, self.terminal.warn)

    def _warn(self, text: str, event: str | None) -> None:
        (self._task.logger if self._task else self._logger).warning("%s", text)
        if event:
            notify(self.recipe, event, text, self._id, self.terminal.warn)

    def _follow(self) -> None:
        with prefect.get_client(sync_client=True) as client:
            while not self._over.wait(_LOOK_SECONDS):
                with suppress(Exception):
                    self._close_finished(client)
                    if task := self._task:
                        self._show(client, task)
                    self._look_for_cancellation(client)
            with suppress(Exception):
                self._close_finished(client)

    def _show(self, client: Any, task: _Task) -> None:
        """A long stage is reported less and less often, as the server keeps an event for each update."""
        now, note, percent = time.monotonic(), self.terminal.latest, round(100 * self.terminal.share, 1)
        pause = min((now - task.began) / 50, _LONGEST_PAUSE)
        if not note or now - task.shown < pause:
            return
        task.shown = now
        key = artifact_key(self.recipe.name, task.name, "progress")
        description = note.replace("  ", "  \n")  # a line for each figure
        self._put(client, task, key=key, type="progress", data=percent, description=description)
        if now - task.logged > max(_LOG_SECONDS, 10 * pause):
            task.logged = now
            task.logger.info("%s", note)
            if course := rounds_so_far(task.step()):
                for artifact in course_artifacts(self.recipe.name, task.name, course):
                    self._put(client, task, **artifact)

    def _put(self, client: Any, task: _Task, key: str, type: str, **shown: Any) -> None:
        if key in task.artifacts:
            client.update_artifact(task.artifacts[key], ArtifactUpdate(**shown))
        else:
            made = ArtifactCreate(key=key, type=type, flow_run_id=self._id, task_run_id=task.id, **shown)
            task.artifacts[key] = client.create_artifact(made).id

    def _close_finished(self, client: Any) -> None:
        while self._finished:
            for artifact in self._finished.pop().artifacts.values():
                client.delete_artifact(artifact)

    def _look_for_cancellation(self, client: Any) -> None:
        """Only for a run without a deployment; a runner or worker stops the others."""
        ours = client.read_flow_run(self._id)
        wanted = (ours.state.is_cancelling() or ours.state.is_cancelled()) and not ours.deployment_id
        if wanted and self._in_main_thread and not self.cancelled:
            self.cancelled = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

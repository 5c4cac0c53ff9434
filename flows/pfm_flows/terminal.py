"""What a run shows while it works. Everything else that the process prints goes to a log file."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from pfm_core import storage
from pfm_core.redaction import redacted
from pfm_flows.summary import STATE_STYLES, amount, duration, printable

_QUIET_SECONDS = 15  # between lines of progress, where there is no terminal to draw a bar on
_RATE_SECONDS = 30


class Terminal:
    def __init__(self, log: Path) -> None:
        self.log = log
        self.on_warning: Callable[[str, str | None], None] = lambda text, event: None
        self.latest, self.share = "", 0.0  # the last note, and how much of the work is done

    def __enter__(self) -> Self:
        self._stack = stack = ExitStack()
        with storage.guarded(str(self.log)):
            log = stack.enter_context(self.log.open("ab", buffering=0))
        sys.stdout.flush()
        # A notebook has its own stderr. Otherwise we keep the descriptor that we are about to divert.
        screen = sys.stderr
        if screen is sys.__stderr__:
            screen = stack.enter_context(open(os.dup(2), "w", encoding=sys.stderr.encoding, errors="replace"))
        for descriptor in (1, 2):  # native code and child processes write to these
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(log.fileno(), descriptor)
        if sys.stderr is not sys.__stderr__:
            stack.enter_context(redirect_stdout(sys.__stdout__))
            stack.enter_context(redirect_stderr(sys.__stderr__))
        stack.callback(_flush_quietly)

        self.console = Console(file=screen, highlight=False, soft_wrap=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(24),
            TextColumn("{task.fields[note]}", markup=False),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
            disable=not self.console.is_terminal,
        )
        self._task = self._bar.add_task("", note="")
        stack.enter_context(self._bar)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def begin(self, name: str) -> None:
        self._name, self._printed = name, time.monotonic()
        self.latest, self.share = "", 0.0
        self._history: deque[tuple[float, float]] = deque()
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(name, total=None, note="")

    def heading(self, text: str) -> None:
        self.console.print(Text(f"\n{printable(text)}", "bold"))

    def note(self, text: str) -> None:
        self.latest = text
        self._bar.update(self._task, note=text)
        if not self.console.is_terminal and time.monotonic() - self._printed > _QUIET_SECONDS:
            self._printed = time.monotonic()
            self.console.print(Text(f"  {self._name}: {text}"))

    def record(self, text: str) -> None:
        """Write to the log alone."""
        with suppress(OSError):  # the disk may be full
            os.write(2, f"{redacted(text)}\n".encode(errors="replace"))

    def warn(self, text: str, event: str | None = None) -> None:
        """An `event` is one that people want to be notified of."""
        self.record(text := redacted(text))
        self.console.print(Text(f"Warning: {printable(text)}", "bold yellow"))
        self.on_warning(text, event)

    def progress(self, done: float, total: float, unit: str, detail: str = "") -> None:
        """Show how far the current piece of work is, with its rate and the time left."""
        now, history = time.monotonic(), self._history
        if history and done < history[-1][1]:  # the stage has moved on to other work
            history.clear()
        history.append((now, done))
        while len(history) > 2 and now - history[1][0] > _RATE_SECONDS:
            history.popleft()
        parts = [f"{amount(done)}/{amount(total)} {unit}"]
        if done > history[0][1]:
            rate = (done - history[0][1]) / (now - history[0][0])
            parts += [f"{amount(rate)}/s", f"{timedelta(seconds=round((total - done) / rate))} left"]
        self.share = done / (total or 1)
        self._bar.update(self._task, completed=done, total=total)
        self.note("  ".join([*parts, detail]).strip())

    def finish(self, name: str, report: dict[str, Any], outcome: str) -> None:
        seconds = duration(report["seconds"]) if report["state"] == "ran" else ""
        state = (f"{report['state']:<7}", STATE_STYLES[report["state"]])
        self.console.print(Text.assemble(state, (f"{name:<20} ", "bold"), (f"{seconds:>7}  ", "dim"), outcome))
        for warning in report["stats"].get("warnings", ()):
            self.warn(warning)


def _flush_quietly() -> None:
    with suppress(OSError):
        sys.stdout.flush()

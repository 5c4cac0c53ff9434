"""How a rank and whatever launched it keep in touch."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


class Stopped(Exception):
    """Training was asked to stop, and has saved a checkpoint."""


@dataclass
class Pulse:
    beats: int = 0  # the same on all ranks at the same point, so the rank that the others wait for has the fewest
    steady: bool = False  # whether beats should come as regularly as steps
    latest: dict[str, Any] | None = None  # the figures of the last step
    steps: int = 0  # that are planned
    saved: int = 0  # the step of the last checkpoint that this rank has written
    micro_batch: int = 0  # to be halved if memory runs out
    stopping: bool = False

    def beat(self) -> None:
        self.beats += 1

    @contextmanager
    def slow_work(self) -> Iterator[None]:
        """Work that may take much longer than a step. The next step makes the pulse steady again."""
        self.steady = False
        self.beat()
        yield
        self.beat()

    def stop_on_sigterm(self) -> None:
        """One rank's signal makes all of them save and raise `Stopped`."""
        signal.signal(signal.SIGTERM, lambda number, frame: setattr(self, "stopping", True))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

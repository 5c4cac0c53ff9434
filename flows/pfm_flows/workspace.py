"""Where artifacts live: `WORKSPACE/STAGE/KEY-ATTEMPT/`, which counts once it holds its `manifest.json`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_core.pieces import Piece, Store

FORMAT = 1


@dataclass(frozen=True)
class Artifact:
    path: str
    identity: dict[str, Any]  # all that the key was made from
    digest: str  # of the output
    stats: dict[str, Any]
    files: list[str]  # those that an export copies
    seconds: float
    finished: float

    @staticmethod
    def at(path: str) -> "Artifact | None":
        if (manifest := storage.read_json(f"{path}/manifest.json")) is None:
            return None
        if manifest.pop("format") > FORMAT:
            raise Failure(f"{path} was written by a newer pfm. Upgrade pfm to use this workspace.")
        return Artifact(path, **manifest)

    def commit(self) -> None:
        manifest = {name: value for name, value in vars(self).items() if name != "path"}
        storage.write_json(f"{self.path}/manifest.json", {"format": FORMAT, **manifest})

    def pieces(self) -> list[Piece]:
        return [Piece(**piece) for piece in storage.read_json(f"{self.path}/pieces.json")]


@dataclass(frozen=True)
class Workspace:
    root: str

    @property
    def store(self) -> Store:
        return Store(f"{self.root}/pieces")

    def local(self, name: str) -> Path:
        """A folder on this machine for logs or locks: in the workspace, unless that is remote."""
        home = Path(self.root) if storage.is_local(self.root) else storage.cache_folder() / storage.digest(self.root)
        (home / name).mkdir(parents=True, exist_ok=True)
        return home / name

    def attempts(self, stage: str, key: str) -> tuple[Artifact | None, str]:
        """The newest complete attempt, and the folder of the one after it, which may have been begun."""
        folder = f"{self.root}/{stage}"
        numbers = [int(name.rpartition("-")[2]) for name in storage.names(folder) if name.startswith(f"{key}-")]
        for number in sorted(numbers, reverse=True):
            if artifact := Artifact.at(f"{folder}/{key}-{number}"):
                return artifact, f"{folder}/{key}-{number + 1}"
        return None, f"{folder}/{key}-1"

    def latest(self, stage: str) -> Artifact | None:
        """The stage's last result, whatever its key."""
        found = (Artifact.at(f"{self.root}/{stage}/{name}") for name in storage.names(f"{self.root}/{stage}"))
        return max(filter(None, found), key=lambda artifact: artifact.finished, default=None)

    @contextmanager
    def lease(self, stage: str, key: str, on_wait: Callable[[], None]) -> Iterator[None]:
        """Make other runs of the same artifact wait. The system frees the lease if this process dies."""
        lock = filelock.FileLock(self.local("leases") / f"{stage}-{key}")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            on_wait()
            lock.acquire(poll_interval=0.2)
        try:
            yield
        finally:
            lock.release()


def new_log(workspace: Workspace) -> Path:
    return workspace.local("logs") / f"{time.strftime('%Y%m%d-%H%M%S')}.log"

"""Where artifacts live: `WORKSPACE/STAGE/KEY-ATTEMPT/`, which counts once it holds its `manifest.json`."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_core.pieces import Piece, Store

FORMAT = 1


def key_of(identity: Mapping[str, Any]) -> str:
    return storage.digest(identity)[:16]


def stamp() -> str:
    """A name for a log, report or sweep that sorts by time."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"


def read_record(url: str) -> dict[str, Any] | None:
    if (record := storage.read_json(url)) and record.pop("format") > FORMAT:
        raise Failure(f"{url} was written by a newer pfm. Upgrade pfm to use this workspace.")
    return record  # type: ignore[no-any-return]


def write_record(url: str, record: Mapping[str, Any]) -> None:
    storage.write_json(url, {"format": FORMAT, **record})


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
        return Artifact(path, **manifest) if (manifest := read_record(f"{path}/manifest.json")) else None

    def commit(self) -> None:
        write_record(
            f"{self.path}/manifest.json", {name: value for name, value in vars(self).items() if name != "path"}
        )

    def pieces(self) -> list[Piece]:
        return [Piece(**piece) for piece in storage.read_json(f"{self.path}/pieces.json")]


@dataclass(frozen=True)
class Workspace:
    root: str

    @property
    def store(self) -> Store:
        return Store(f"{self.root}/pieces")

    def artifact(self, folder: str) -> Artifact | None:
        return Artifact.at(f"{self.root}/{folder}")

    def folder_of(self, artifact: Artifact | str) -> str:
        """Records name folders from the workspace down, so that it can be moved."""
        return (artifact if isinstance(artifact, str) else artifact.path).removeprefix(f"{self.root}/")

    def attempts(self, stage: str, key: str) -> tuple[Artifact | None, str]:
        """The newest complete attempt, and the folder of the one after it, which may have been begun."""
        folder = f"{self.root}/{stage}"
        numbers = [int(name.rpartition("-")[2]) for name in storage.names(folder) if name.startswith(f"{key}-")]
        for number in sorted(numbers, reverse=True):
            if artifact := Artifact.at(f"{folder}/{key}-{number}"):
                return artifact, f"{folder}/{key}-{number + 1}"
        return None, f"{folder}/{key}-1"

    def artifacts(self, stage: str) -> list[Artifact]:
        """Every result of the stage, whatever its key, oldest first."""
        found = (self.artifact(f"{stage}/{name}") for name in storage.names(f"{self.root}/{stage}"))
        return sorted(filter(None, found), key=lambda artifact: artifact.finished)

    def recipes(self) -> list[str]:
        return storage.names(f"{self.root}/recipes")

    def state(self, recipe: str, name: str) -> str:
        return f"{self.root}/recipes/{recipe}/{name}.json"

    def uses(self, recipe: str) -> dict[str, dict[str, str]]:
        """Each stage's folder in the recipe's `usual` runs, and in the last with `changed` settings.

        Under `begun` is the folder that such a run last worked in.
        """
        return {"usual": {}, "changed": {}} | (read_record(self.state(recipe, "uses")) or {})

    def record_uses(self, recipe: str, kind: str, folders: Mapping[str, str]) -> None:
        uses = self.uses(recipe)
        write_record(self.state(recipe, "uses"), uses | {kind: {**uses[kind], **folders}})

    def last_used(self, recipe: str, stage: str) -> Artifact | None:
        folders = (uses[stage] for uses in self.uses(recipe).values() if stage in uses)
        return next(filter(None, map(self.artifact, folders)), None)

    def purged(self) -> list[str]:
        """The tables in the store with the marks of all that was purged."""
        return list((read_record(f"{self.root}/purged.json") or {}).get("marks", ()))

    def new_log(self) -> Path:
        """On this machine: in the workspace, unless that is remote."""
        home = Path(self.root) if storage.is_local(self.root) else storage.cache_folder() / storage.digest(self.root)
        with storage.guarded(str(home)):
            (home / "logs").mkdir(parents=True, exist_ok=True)
        return home / "logs" / f"{stamp()}.log"

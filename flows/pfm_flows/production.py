"""A recipe's `production` alias, and the releases that it has pointed to."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from pfm_core.errors import Failure, Mistake
from pfm_flows.leases import lease
from pfm_flows.recipe import Recipe
from pfm_flows.workspace import Artifact, Workspace, read_record, write_record

ROLLBACKS_KEPT = 3  # earlier releases that `gc` leaves


def is_model(stage: str) -> bool:
    return stage.startswith(("pretrain", "finetune."))


def model_digests(artifacts: Mapping[str, Artifact]) -> dict[str, str]:
    return {name: artifact.digest for name, artifact in artifacts.items() if is_model(name)}


@dataclass(frozen=True)
class Release:
    """The models of one run, which are promoted together."""

    version: int
    time: str
    by: str  # conditions, or hand
    folders: dict[str, str]  # of the tokenizer, the models and their evaluations, below the workspace
    digests: dict[str, str]  # of the models


@dataclass
class Production:
    workspace: Workspace
    recipe: str
    releases: list[Release] = field(default_factory=list)
    history: list[int] = field(default_factory=list)  # the versions that a rollback goes back through

    @staticmethod
    def of(workspace: Workspace, recipe: str) -> "Production":
        saved = read_record(workspace.state(recipe, "production")) or {"releases": [], "history": []}
        return Production(workspace, recipe, [Release(**each) for each in saved["releases"]], saved["history"])

    @staticmethod
    def of_recipe(recipe: Recipe) -> "Production":
        return Production.of(Workspace(recipe.workspace), recipe.name)

    @contextmanager
    def changing(self) -> Iterator["Production"]:
        """The latest state, which is saved after the block."""
        with lease(self.workspace, f"alias-{self.recipe}", lambda: None):
            yield (latest := Production.of(self.workspace, self.recipe))
            saved = {"releases": [asdict(each) for each in latest.releases], "history": latest.history}
            write_record(self.workspace.state(self.recipe, "production"), saved)

    @property
    def current(self) -> Release | None:
        return self.releases[self.history[-1] - 1] if self.history else None

    @property
    def protected(self) -> list[Release]:
        return [self.releases[version - 1] for version in self.history[-1 - ROLLBACKS_KEPT :]]

    def artifact(self, stage: str) -> Artifact | None:
        """What the current release has for that stage."""
        if not self.current or stage not in self.current.folders:
            return None
        if artifact := self.workspace.artifact(folder := self.current.folders[stage]):
            return artifact
        raise Failure(f"Production's {stage} is gone from {self.workspace.root}/{folder}. Restore it from a copy.")

    def model(self, finetune: str) -> Artifact:
        """The finetuned model of that name, or with none the pretrained one."""
        if model := self.artifact(f"finetune.{finetune}" if finetune else "pretrain"):
            return model
        raise Mistake(f"Production has no finetune '{finetune}'." if self.current else "Nothing has been promoted yet.")

    def release_of(self, artifacts: Mapping[str, Artifact]) -> Release | None:
        return next((each for each in self.releases if each.digests == model_digests(artifacts)), None)

    def promote(self, artifacts: Mapping[str, Artifact], by: str) -> Release:
        kinds = ("tokenizer", "pretrain", "finetune.", "evaluate.")
        folders = {name: self.workspace.folder_of(each) for name, each in artifacts.items() if name.startswith(kinds)}
        version = known.version if (known := self.release_of(artifacts)) else len(self.releases) + 1
        release = Release(version, time.strftime("%Y-%m-%d %H:%M %Z"), by, folders, model_digests(artifacts))
        if release.version not in self.history[-1:]:
            self.releases[version - 1 : version] = [release]
            self.history.append(version)
        return release

    def go_to(self, version: int) -> None:
        self._check_stored(version)
        if version not in self.history[-1:]:
            self.history.append(version)

    def roll_back(self) -> None:
        if len(self.history) < 2:
            raise Mistake(f"'{self.recipe}' has no earlier production model to go back to.")
        self._check_stored(self.history[-2])
        self.history.pop()

    def _check_stored(self, version: int) -> None:
        if not 0 < version <= len(self.releases):
            raise Mistake(f"'{self.recipe}' has no version {version}. `pfm promote --list` shows those that it has.")
        if not all(map(self.workspace.artifact, self.releases[version - 1].folders.values())):
            raise Mistake(f"Version {version} is no longer in the workspace.")

    def describe(self, release: Release) -> dict[str, Any]:
        models = {name: f"{self.workspace.root}/{release.folders[name]}" for name in release.digests}
        return {"version": release.version, "time": release.time, "by": release.by, "models": models}

    def report(self) -> dict[str, Any] | None:
        return self.describe(self.current) if self.current else None

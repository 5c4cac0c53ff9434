"""A stage is a function from artifacts to an artifact."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.files import content_hashes, one_file
from pfm_flows.listing import Listing
from pfm_flows.production import Production
from pfm_flows.recipe import Recipe
from pfm_flows.workspace import Artifact

if TYPE_CHECKING:
    from pfm_flows.stages.job import Job

Inputs = Mapping[str, Artifact]  # by stage
CARD = "README.md"


@dataclass(frozen=True)
class Occasion:
    """What a run finds when it begins."""

    recipe: Recipe
    listing: Listing
    production: Production


@dataclass(frozen=True)
class Output:
    digest: str  # of all that later stages read
    stats: dict[str, Any]
    files: list[str] = field(default_factory=list)

    @staticmethod
    def of_folder(digests: Mapping[str, str], stats: dict[str, Any]) -> "Output":
        """For a stage that writes a Hugging Face folder, given each file's digest."""
        return Output(storage.digest(digests), stats, list(digests))


class Stage(ABC):
    """The key hashes `version`, `settings`, `outside_inputs` and the digests of the stages in `needs`."""

    name: str
    needs: tuple[str, ...] = ()
    version = 1  # raise it when the same settings and inputs come to give another output

    def __init__(self, occasion: Occasion) -> None:
        self.occasion, self.recipe, self.listing = occasion, occasion.recipe, occasion.listing
        self.workspace = occasion.production.workspace

    def identity(self, inputs: Inputs) -> dict[str, Any]:
        return {
            "version": self.version,
            "settings": json.loads(json.dumps(self.settings(inputs))),
            "inputs": {f"the output of {need}": inputs[need].digest for need in self.needs} | self.outside_inputs(),
        }

    def kept(self) -> Artifact | None:
        """An earlier result that stands, whatever the inputs are by now."""
        return None

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        """Every setting that decides the output, with defaults filled in."""
        return {}

    def outside_inputs(self) -> dict[str, str]:
        """A digest of each thing read from outside the workspace, under the words that name it."""
        return {}

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        """What `plan` shows, though some inputs may not exist yet."""
        return self.settings(inputs)

    def check(self, inputs: Inputs) -> None:  # noqa: B027 (most have nothing to check)
        """Raise a `Mistake` now that would otherwise stop the run later."""

    def reason(self, inputs: Inputs, last: Artifact) -> str | None:
        """Why it runs again, if that can be said better than by listing what has changed since `last`."""
        return None

    def head_start(self, inputs: Inputs, identity: dict[str, Any], folder: str) -> str | None:
        """A checkpoint of another attempt from which the one in `folder` can go on."""
        return None

    @abstractmethod
    def run(self, job: "Job") -> Output: ...

    def tidy(self, job: "Job") -> None:  # noqa: B027 (most leave nothing)
        """Remove what only an unfinished attempt needs."""

    def export(self, artifact: Artifact, destination: str) -> None:
        if not artifact.files:
            raise Mistake(f"{self.name} has nothing to export: choose a data stage up to dedup, or a model.")
        export_folder(artifact, destination)


def export_folder(artifact: Artifact, destination: str) -> None:
    files = [*{CARD} & set(storage.names(artifact.path)), *artifact.files]
    if not (storage.read_json(f"{destination}/config.json") or {}).get("pfm_format"):
        for name in set(files) & set(storage.names(destination)):
            if storage.read(f"{destination}/{name}") != storage.read(f"{artifact.path}/{name}"):
                raise Mistake(f"{destination} already holds another {name}. Choose an empty folder.")
    for name in files:
        storage.copy(f"{artifact.path}/{name}", f"{destination}/{name}")


def file_digest(setting: str, url: str) -> dict[str, str]:
    """The `outside_inputs` of a stage that reads the one file that `setting` names."""
    try:
        return {f"the file in {setting}": content_hashes([one_file(url)])[0]}
    except Mistake as error:
        raise Mistake(f"{setting}: {error}") from None


def stage_of_model(model: str) -> str:
    return model if model == "pretrain" else f"finetune.{model}"

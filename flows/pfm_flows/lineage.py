"""What each model was trained on: the documents in a step, and the steps and models that a document reached."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.training import history
from pfm_flows.production import Production
from pfm_flows.workspace import Artifact, Workspace, read_record, write_record

if TYPE_CHECKING:
    from pfm_core.shards.mixture import Mixture

_EXCERPT_TOKENS = 60

Rows = Mapping[str, list[int]]  # by shard


@dataclass(frozen=True)
class Leg:
    """One pretraining's batches. A model that was trained on from another has that one's legs too."""

    folder: str  # of the model that it made, below the workspace
    listing: str  # the table of row groups, in the store
    phases: list[tuple[int, dict[str, float]]]
    context: int
    seed: int
    batch_size: int
    steps: int
    left_out: list[list[int]]  # the first and last step of each rollback

    def mixture(self, workspace: Workspace) -> "Mixture":
        from pfm_core.shards.mixture import Mixture

        store = workspace.store
        return Mixture(store, store.url(self.listing), dict(self.phases), self.context, self.seed)

    def took(self, step: int) -> bool:
        return not any(first <= step <= last for first, last in self.left_out)

    def shards(self, workspace: Workspace) -> list[str]:
        return list(workspace.store.column(self.listing, "shard").unique().to_pylist())


@dataclass(frozen=True)
class Lineage:
    """`lineage.json`, which a pretraining writes before its first step."""

    legs: list[Leg]
    tokenizer: str  # its folder, below the workspace
    pieces: list[str]  # ingested up to then; any other is new to the model

    @property
    def base(self) -> str | None:
        """The folder of the model that this one was trained on from."""
        return self.legs[-2].folder if len(self.legs) > 1 else None

    def write(self, folder: str) -> None:
        write_record(f"{folder}/lineage.json", asdict(self))

    @staticmethod
    def at(folder: str) -> "Lineage | None":
        if not (saved := read_record(f"{folder}/lineage.json")):
            return None
        *earlier, last = (Leg(**leg) for leg in saved["legs"])
        spikes = storage.read_json(f"{folder}/rollbacks.json") or []
        spikes = finished.stats["rollbacks"] if (finished := Artifact.at(folder)) else spikes
        last = replace(last, left_out=[[spike["first"], spike["last"]] for spike in spikes])
        return Lineage([*earlier, last], saved["tokenizer"], saved["pieces"])


def lineages(workspace: Workspace) -> Iterator[Lineage]:
    """Of each model in the workspace. An unfinished one has come as far as its last checkpoint."""
    for name in storage.names(f"{workspace.root}/pretrain"):
        if lineage := Lineage.at(folder := f"{workspace.root}/pretrain/{name}"):
            if not Artifact.at(folder):
                lineage.legs[-1] = replace(lineage.legs[-1], steps=max(history.checkpoints(folder), default=0))
            yield lineage


def trace(workspace: Workspace, folder: str | None, step: int) -> dict[str, Any]:
    from pfm_core.models.origin import read_tokenizer
    from pfm_core.shards.tracing import documents_at

    if not folder or not (lineage := Lineage.at(folder)):
        raise Mistake("No pretraining has begun with these settings and files. Run `pfm run` first.")
    if not 1 <= step <= (leg := lineage.legs[-1]).steps:
        raise Mistake(f"--step {step}: the pretraining has the steps 1 to {leg.steps:,}.")
    tokenizer = read_tokenizer(f"{workspace.root}/{lineage.tokenizer}")
    found = documents_at(leg.mixture(workspace), range((step - 1) * leg.batch_size, step * leg.batch_size))
    documents = [
        {
            "sequence": each["sequence"],
            "id": each["id"],
            "source": each["stream"].partition(" ")[0],
            "tokens": len(each["tokens"]),
            "text": tokenizer.decode(each["tokens"][:_EXCERPT_TOKENS]) if any(each["tokens"]) else "",
        }
        for each in sorted(found, key=lambda each: each["sequence"])
    ]
    return {"model": folder, "step": step, "left_out": not leg.took(step), "documents": documents}


def rows_named(workspace: Workspace, name: str) -> dict[int, dict[str, list[int]]]:
    """Where the documents of that id are in any model's shards, by their `normal` hash."""
    import pyarrow.compute as pc

    def search(shard: str) -> list[tuple[int, str, int]]:
        ids, normal = workspace.store.get(shard, ["id", "normal"]).columns
        return [(normal[row].as_py(), shard, row) for row in pc.indices_nonzero(pc.equal(ids, name)).to_pylist()]

    legs = {leg.listing: leg for lineage in lineages(workspace) for leg in lineage.legs}
    found: dict[int, dict[str, list[int]]] = {}
    with ThreadPoolExecutor(8) as pool:
        for hits in pool.map(search, {shard for leg in legs.values() for shard in leg.shards(workspace)}):
            for normal, shard, row in hits:
                found.setdefault(normal, {}).setdefault(shard, []).append(row)
    return found


def models_that_saw(workspace: Workspace, rows: Rows) -> list[dict[str, Any]]:
    """Each model that was trained on any of these rows, with the `steps`, or the model that it has them `through`."""
    if not rows:
        return []
    from pfm_core.shards.tracing import places_of

    steps: dict[str, list[int]] = {}
    models: list[dict[str, Any]] = []
    for lineage in lineages(workspace):
        for leg in lineage.legs:
            if leg.folder not in steps:
                reached = places_of(leg.mixture(workspace), rows, leg.steps * leg.batch_size) // leg.batch_size + 1
                steps[leg.folder] = sorted(filter(leg.took, set(reached.tolist())))
        *earlier, own = (leg.folder for leg in lineage.legs)
        through = next((f"{workspace.root}/{folder}" for folder in earlier if steps[folder]), None)
        if steps[own] or through:
            models.append({"path": f"{workspace.root}/{own}", "steps": steps[own], "through": through})
    models += _finetuned(workspace, [model["path"] for model in models])

    aliases = [(name, Production.of(workspace, name).report()) for name in workspace.recipes()]
    for model in models:
        model["production_of"] = [
            name for name, alias in aliases if alias and model["path"] in alias["models"].values()
        ]
    return models


def _finetuned(workspace: Workspace, folders: list[str]) -> Iterator[dict[str, Any]]:
    stages = [name for name in storage.names(workspace.root) if name.startswith("finetune.")]
    finetunes = [artifact for stage in stages for artifact in workspace.artifacts(stage)]
    parents = list(filter(None, map(Artifact.at, folders)))
    for parent in parents:  # which grows
        for child in [each for each in finetunes if parent.digest in each.identity["inputs"].values()]:
            finetunes.remove(child)
            parents.append(child)
            yield {"path": child.path, "steps": [], "through": parent.path}

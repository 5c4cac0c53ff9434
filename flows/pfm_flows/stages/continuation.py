"""Under `on_new_data: continue`, which model a pretraining starts from, and what is new to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_flows.lineage import Lineage
from pfm_flows.production import Production
from pfm_flows.workspace import Artifact


def stream_name(source: str, new: bool) -> str:
    return f"{source} ({'new' if new else 'old'})"


@dataclass(frozen=True)
class Continuation:
    base: Artifact
    lineage: Lineage  # the base's
    new_shards: set[str]
    sizes: dict[str, tuple[int, int]]  # each source's new and old tokens

    @staticmethod
    def find(production: Production, shards: Artifact, suits: Callable[[Artifact], bool]) -> "Continuation | None":
        """From production's model if anything is new to it. Otherwise this pretraining is the one that made it."""
        base, origins = production.artifact("pretrain"), storage.read_json(f"{shards.path}/origins.json")
        if not base or not suits(base):
            return None
        while lineage := Lineage.at(base.path):
            if (found := Continuation._from(base, lineage, origins)).new_shards:
                return found
            if not lineage.base:
                break
            if not (base := production.workspace.artifact(lineage.base)):
                raise Failure(
                    f"Production's model was trained on from {lineage.base}, which is gone. "
                    "Add data, or set `on_new_data: retrain`."
                )
        return None

    @staticmethod
    def _from(base: Artifact, lineage: Lineage, origins: list[dict[str, Any]]) -> "Continuation":
        known, shards, sizes = set(lineage.pieces), set(), dict[str, tuple[int, int]]()
        for origin in origins:
            new, old = sizes.get(origin["source"], (0, 0))
            if origin["piece"] in known:
                sizes[origin["source"]] = new, old + origin["tokens"]
            elif origin["tokens"]:
                sizes[origin["source"]] = new + origin["tokens"], old
                shards.add(origin["shard"])
        return Continuation(base, lineage, shards, sizes)

    def relabelled(self, listing: Any) -> Any:
        """The table of row groups, with each source's new and old ones as streams of their own."""
        pairs = zip(listing["source"].to_pylist(), listing["shard"].to_pylist(), strict=True)
        return listing.set_column(0, "source", [[stream_name(name, shard in self.new_shards) for name, shard in pairs]])

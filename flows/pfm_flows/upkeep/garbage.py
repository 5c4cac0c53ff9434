"""Find and remove what no recipe, alias or unfinished stage needs."""

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pfm_core import storage
from pfm_flows.leases import Taken, give_up, whole_workspace
from pfm_flows.lineage import Lineage
from pfm_flows.pipeline import open_pipeline
from pfm_flows.production import Production
from pfm_flows.recipe import Recipe
from pfm_flows.workspace import Workspace

KEPT_DAYS = 30  # for logs and reports
_STAGE = r"(?:ingest|filter|dedup|tokenizer|shard|pretrain|promote|(?:finetune|evaluate)\.[\w-]+)"
_ATTEMPT = re.compile(rf"{_STAGE}/[0-9a-f]{{16}}-\d+(?=/)")
_STORED = re.compile(r"\w+/[0-9a-f]{32}\.(?:parquet|json)")
_LISTS = ("pieces.json", "origins.json", "receipts.json")  # in which an attempt names what it has in the store


def collect(recipe: Recipe, remove: bool) -> dict[str, Any]:
    """What can be freed, and with `remove` what was. While a run is under way, that is nothing."""
    workspace = Workspace(recipe.workspace)
    answer: dict[str, Any] = {"bytes": 0, "kinds": {}, "paths": [], "removed": remove, "busy": False}
    if not workspace.recipes():
        return answer
    try:
        with whole_workspace(workspace, give_up):
            garbage = _garbage(workspace, recipe)
            if remove:
                _remove(workspace, garbage)
    except Taken:
        return answer | {"busy": True, "removed": False}
    kinds = Counter[str]()
    for path, size in garbage.items():
        kinds[path.partition("/")[0]] += size
    return answer | {"bytes": kinds.total(), "kinds": dict(kinds), "paths": sorted(garbage)}


def _garbage(workspace: Workspace, recipe: Recipe) -> dict[str, int]:
    """Sizes by path. Only what pfm itself would have named so is touched, as a workspace may hold other things."""
    attempts = set(_needed_attempts(workspace, recipe))
    stored = _needed_in_store(workspace, attempts)
    oldest = time.strftime("%Y%m%d", time.localtime(time.time() - KEPT_DAYS * 86400))
    garbage = Counter[str]()
    for path, size in storage.sizes(workspace.root).items():
        if attempt := _ATTEMPT.match(path):
            if attempt[0] not in attempts:
                garbage[attempt[0]] += size
            elif path.endswith(".draft"):
                garbage[path] = size
        elif path.startswith("pieces/"):
            name = path.removeprefix("pieces/")
            if name.endswith(".draft") or (_STORED.fullmatch(name) and name not in stored):
                garbage[path] = size
        elif frozen := re.fullmatch(r"recipes/[^/]+/frozen/(\w+)\.json", path):
            if not any(folder.startswith(f"pretrain/{frozen[1]}") for folder in attempts):
                garbage[path] = size
        elif (dated := re.fullmatch(r"(?:logs|reports)/(\d{8})-\d{6}-\w{4}\.\w+", path)) and dated[1] < oldest:
            garbage[path] = size
    return garbage


def _needed_attempts(workspace: Workspace, recipe: Recipe) -> Iterator[str]:
    yield from (pipeline := open_pipeline(recipe)).borrowed.values()
    for step in pipeline.plan().values():
        if path := step.report()["path"]:
            yield workspace.folder_of(path)
    for name in workspace.recipes():
        uses = workspace.uses(name)
        unfinished = "begun" in uses["changed"] and not workspace.artifact(uses["changed"]["begun"])
        yield from uses["usual"].values()
        yield from uses["changed"].values() if unfinished or name != recipe.name else ()
        for release in Production.of(workspace, name).protected:
            yield from release.folders.values()
            lineage = Lineage.at(f"{workspace.root}/{release.folders['pretrain']}")
            yield from [lineage.base] if lineage and lineage.base else ()  # from which it would be trained again


def _needed_in_store(workspace: Workspace, attempts: Iterable[str]) -> set[str]:
    def named_in(url: str) -> list[str]:
        with suppress(FileNotFoundError):
            return _STORED.findall(storage.read(url).decode())
        return []

    needed, folders = set(workspace.purged()), [f"{workspace.root}/{folder}" for folder in attempts]
    with ThreadPoolExecutor(16) as pool:
        needed.update(*pool.map(named_in, [f"{folder}/{name}" for folder in folders for name in _LISTS]))
        needed.update(*pool.map(named_in, [workspace.store.url(name) for name in needed if name.endswith(".json")]))
    # A model's shards are the record of what it saw.
    for leg in {leg.listing: leg for each in map(Lineage.at, folders) if each for leg in each.legs}.values():
        needed.update([leg.listing], leg.shards(workspace))
    return needed


def _remove(workspace: Workspace, garbage: Iterable[str]) -> None:
    """Whatever vouches for a file goes before that file, so an interruption leaves nothing that looks whole."""
    attempts = [path for path in garbage if path.count("/") == 1 and _ATTEMPT.match(f"{path}/")]
    first = [f"{folder}/{name}" for folder in attempts for name in ("lineage.json", "manifest.json")]
    receipts = [path for path in garbage if path.startswith("pieces/receipts/")]
    with ThreadPoolExecutor(16) as pool:
        for paths in (first, receipts, garbage):
            list(pool.map(storage.remove, [f"{workspace.root}/{path}" for path in paths]))

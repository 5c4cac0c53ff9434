"""Erase the documents that a recipe excludes, with their duplicates, from everything in its workspace."""

import itertools
from collections.abc import Iterator
from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_flows.leases import whole_workspace
from pfm_flows.lineage import models_that_saw
from pfm_flows.monitoring import report
from pfm_flows.recipe import Recipe
from pfm_flows.session import session_for
from pfm_flows.stages.exclusion import excluded_names, marks_of, signatures_of
from pfm_flows.stages.job import Job
from pfm_flows.workspace import Workspace, write_record


def purge(recipe: Recipe, dry_run: bool) -> dict[str, Any]:
    if not any(excluded_names(recipe)):
        raise Mistake("The recipe has no `exclude`. List there the ids, URLs or domains of the documents to erase.")
    workspace = Workspace(recipe.workspace)
    with session_for(recipe) as session:
        terminal = session.terminal
        terminal.begin("purge")
        with whole_workspace(workspace, lambda: terminal.note("waiting for the runs under way to end")):
            job = Job(f"{workspace.root}/purging", {}, {}, workspace.store, session.cluster, terminal, forced=False)
            answer = _purge(job, workspace, recipe, dry_run)
            storage.remove(job.folder)
    return answer | {"erased": not dry_run}


def _purge(job: Job, workspace: Workspace, recipe: Recipe, dry_run: bool) -> dict[str, Any]:
    from pfm_core.corpus import erasure

    def stored(kind: str) -> list[str]:
        return [f"{kind}/{name}" for name in storage.names(job.store.url(kind))]

    def each(function: Any, calls: list[tuple[Any, ...]], unit: str) -> list[Any]:
        results = {}
        for index, result in job.cluster.each(function, ((job.store, *call) for call in calls)):
            results[index] = result
            job.terminal.progress(len(results), len(calls), unit)
        return [results[index] for index in range(len(calls))]

    tables = stored("documents")
    signatures = signatures_of(job, tables, [1] * len(tables))
    if not (marks := marks_of(job, recipe, tables, signatures)):
        return {"documents": [], "models": []}
    pairs = list(zip(tables, signatures, strict=True))
    found = each(erasure.marked_keys, [(*pair, marks, recipe.dedup.threshold) for pair in pairs], "pieces searched")
    if not (keys := sorted(set(itertools.chain(*found)))):
        return {"documents": [], "models": []}
    table, ids, shards = erasure.store_keys(job.store, keys), {name for name, _ in keys}, stored("shards")
    held = each(erasure.marked_rows, [(shard, table) for shard in shards], "shards searched")
    rows = {shard: some for shard, some in zip(shards, held, strict=True) if some}
    answer = {"documents": sorted(ids), "models": models_that_saw(workspace, rows)}
    if dry_run:
        return answer

    # First, so that no run takes an erased table for a whole one, and an interrupted purge finds the rest again.
    write_record(f"{workspace.root}/purged.json", {"marks": [marks]})
    samples = [job.store.url(name) for name in stored("held_out")]
    samples += [url for folder in ("shard", "sweeps") for url in _files(workspace, folder, "held_out.parquet")]
    each(erasure.erase_held_out, [(url, table) for url in samples], "samples")
    each(erasure.erase_tokens, list(rows.items()), "shards")
    _erase_quotations(workspace, ids)
    each(erasure.erase_documents, [(*pair, table) for pair in pairs], "pieces")
    return answer


def _files(workspace: Workspace, stage: str, name: str) -> Iterator[str]:
    folders = (f"{workspace.root}/{stage}/{attempt}" for attempt in storage.names(f"{workspace.root}/{stage}"))
    return (f"{folder}/{name}" for folder in folders if name in storage.names(folder))


def _erase_quotations(workspace: Workspace, ids: set[str]) -> None:
    """From samples and reports, and in what killed runs left half written or had copied for a cluster."""
    for url in itertools.chain(*(_files(workspace, stage, "samples.json") for stage in ("filter", "dedup"))):
        samples = storage.read_json(url)
        for documents in (documents for reasons in samples.values() for documents in reasons.values()):
            documents[:] = [document for document in documents if document["id"] not in ids]
        storage.write_json(url, samples)
    for name in storage.names(f"{workspace.root}/reports"):
        if name.endswith(".html") and report.quotes(url := f"{workspace.root}/reports/{name}", ids):
            storage.remove(url)
    for url in itertools.chain(*(_files(workspace, stage, "inputs") for stage in ("ingest", "filter", "dedup"))):
        storage.remove(url)
    for name in storage.sizes(workspace.store.root):
        if name.endswith(".draft"):
            storage.remove(workspace.store.url(name))

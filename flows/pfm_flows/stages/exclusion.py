"""From a recipe's `exclude`, and the workspace's purges, to the marks of the excluded documents."""

from collections.abc import Sequence

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_flows.recipe import Recipe
from pfm_flows.stages.job import Call, Job
from pfm_flows.workspace import Workspace

SIGNATURES = 1  # the version of `store_signatures`


def excluded_names(recipe: Recipe) -> tuple[list[str], list[str]]:
    """The ids, and the URLs and domains."""
    ids, urls, domains = (entries(f"exclude.{key}", listed) for key, listed in recipe.exclude)
    for entry in urls + domains:
        if "." not in entry.strip("*."):  # `com` would take a large part of the web
            raise Mistake(f"exclude: '{entry}' is neither a URL nor a domain such as example.org.")
    return ids, urls + domains


def entries(setting: str, listed: list[str] | str) -> list[str]:
    if isinstance(listed, list):
        return listed
    try:
        lines = map(str.strip, storage.read(listed).decode("utf-8-sig").splitlines())
    except (OSError, UnicodeDecodeError):
        raise Mistake(f"{setting}: {listed} is no file of UTF-8 text. A single entry goes in brackets.") from None
    return [line for line in lines if line and not line.startswith("# ")]


def signatures_of(job: Job, tables: Sequence[str], sizes: Sequence[int]) -> list[str]:
    from pfm_core.corpus.dedup import store_signatures

    calls = [Call([SIGNATURES, name], (job.store, name), size) for name, size in zip(tables, sizes, strict=True)]
    return job.map(store_signatures, calls, "documents")


def marks_of(job: Job, recipe: Recipe, tables: Sequence[str], signatures: Sequence[str]) -> str | None:
    """One table with the marks of the documents in `tables` that the recipe names, and those of earlier purges."""
    from pfm_core.corpus import exclusion

    found = Workspace(recipe.workspace).purged()
    if any(names := excluded_names(recipe)):
        fields = sorted({source.url_field for source in recipe.sources.values()})
        wanted = (exclusion.store_names(job.store, *names), fields)
        calls = [Call([pair, wanted], (job.store, *pair, *wanted), 1) for pair in zip(tables, signatures, strict=True)]
        found += [name for each in job.map(exclusion.find_marks, calls, "pieces searched") for name in each]
    return job.map(exclusion.join_marks, [Call(found, (job.store, found), 1)], "lists")[0] if found else None

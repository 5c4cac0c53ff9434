"""The input files of a run, in the order in which they arrived."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.files import File, content_hashes, find_files
from pfm_core.redaction import redacted
from pfm_flows.recipe import Recipe
from pfm_flows.workspace import Workspace, read_record, write_record


@dataclass(frozen=True)
class Entry:
    source: str
    file: File
    content: str  # a hash, or a remote file's ETag
    arrival: int  # 0 for the files of the recipe's first run, 1 for those that were new in a later one, ...


@dataclass(frozen=True)
class Listing:
    entries: list[Entry]
    skipped: dict[str, list[str]]  # by source, the files of a kind that no reader takes

    @staticmethod
    def of(recipe: Recipe) -> "Listing":
        from pfm_core.corpus.readers import READERS

        arrivals = _arrivals(recipe)
        now = max(arrivals.values(), default=-1) + 1
        entries, skipped = [], {}
        for name, source in recipe.sources.items():
            try:
                found = find_files(source.path)
            except Mistake as error:
                raise Mistake(f"sources.{name}.path: {error}") from None
            if not source.path.startswith(f"{recipe.workspace}/"):  # a source may hold the workspace
                found = [file for file in found if not file.url.startswith(f"{recipe.workspace}/")]
            skipped[name] = [file.name for file in found if file.extension not in READERS]
            if not (files := [file for file in found if file.extension in READERS]):
                raise Mistake(
                    f"sources.{name}.path: pfm reads none of the files at {source.path} "
                    f"({', '.join(skipped[name][:3])}). It reads {', '.join(READERS)}, also compressed."
                )
            for file, content in zip(files, content_hashes(files), strict=True):
                entries.append(Entry(name, file, content, arrivals.get(f"{name}/{file.name}", now)))
        return Listing(sorted(entries, key=lambda entry: entry.arrival), skipped)

    def record_arrivals(self, recipe: Recipe) -> None:
        known = _arrivals(recipe)
        ours = {f"{entry.source}/{entry.file.name}": entry.arrival for entry in self.entries}
        if ours.keys() - known.keys():
            write_record(_state(recipe, "arrivals"), {"files": ours | known})

    def freeze(self, recipe: Recipe, key: str) -> None:
        """Keep this list for finishing the pretraining of that key, which will not have to read the files again."""
        entries = [replace(entry, file=replace(entry.file, url=redacted(entry.file.url))) for entry in self.entries]
        write_record(
            _state(recipe, f"frozen/{key}"), {"paths": _paths(recipe), **asdict(replace(self, entries=entries))}
        )

    @staticmethod
    def thaw(recipe: Recipe, key: str) -> None:
        storage.remove(_state(recipe, f"frozen/{key}"))

    @staticmethod
    def frozen(recipe: Recipe) -> Iterator["Listing"]:
        folder = _state(recipe, "frozen").removesuffix(".json")
        for name in storage.names(folder):
            if (saved := read_record(f"{folder}/{name}")) and saved["paths"] == _paths(recipe):
                entries = [Entry(**entry | {"file": File(**entry["file"])}) for entry in saved["entries"]]
                yield Listing(entries, saved["skipped"])


def _arrivals(recipe: Recipe) -> dict[str, int]:
    return dict((read_record(_state(recipe, "arrivals")) or {}).get("files", {}))


def _paths(recipe: Recipe) -> dict[str, str]:
    return {name: redacted(source.path) for name, source in recipe.sources.items()}


def _state(recipe: Recipe, name: str) -> str:
    return Workspace(recipe.workspace).state(recipe.name, name)

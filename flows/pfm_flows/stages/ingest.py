"""Read the sources' files into pieces of documents."""

from collections.abc import Iterator
from typing import Any

from pfm_core import storage
from pfm_core.corpus.readers import READERS, Span
from pfm_core.errors import Mistake
from pfm_core.files import File
from pfm_core.pieces import Piece
from pfm_flows.listing import Entry
from pfm_flows.stages.funnel import Count, DocumentStage, funnel_stats
from pfm_flows.stages.job import Call, Job
from pfm_flows.stages.stage import Inputs, Output
from pfm_flows.summary import size

SPAN_BYTES = 12 << 20  # a larger file is cut, if its format allows
_SMALL_BYTES = 1 << 20  # smaller files are read in bundles
_BUNDLE_FILES = 512  # on average

Bundle = list[tuple[Entry, Span]]  # what one task reads


class Ingest(DocumentStage):
    name = "ingest"

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        fields = {"text_field", "id_field", "extractor"}
        return {"sources": {name: source.model_dump(include=fields) for name, source in self.recipe.sources.items()}}

    def outside_inputs(self) -> dict[str, str]:
        files = [(entry.source, entry.file.name, entry.content) for entry in self.listing.entries]
        return {"the input files": storage.digest(files)}

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        sizes: dict[str, list[int]] = {source: [] for source in self.recipe.sources}
        for entry in self.listing.entries:
            sizes[entry.source].append(entry.file.size)
        return {
            name: {"files": len(files), "size": size(sum(files)), "skipped": len(self.listing.skipped[name]) or None}
            for name, files in sizes.items()
        }

    def run(self, job: Job) -> Output:
        from pfm_core.corpus.ingest import ingest

        bundles, calls = list(_bundles(self._spans(job))), []
        settings, purged = self.settings(job.inputs)["sources"], self.workspace.purged()
        for bundle in bundles:
            name = bundle[0][0].source
            spans = [(entry.file.name, entry.content, span.start, span.stop) for entry, span in bundle]
            weight = sum(SPAN_BYTES if span.start or span.stop else entry.file.size for entry, span in bundle)
            arguments = (job.store, [span for _, span in bundle], self.recipe.sources[name], purged)
            calls.append(Call([self.version, settings[name], spans], arguments, weight))

        pieces: list[Piece] = []
        counts = {source: Count() for source in self.recipe.sources}
        problems: dict[str, list[str]] = {source: [] for source in self.recipe.sources}
        unknown = {source: list(files) for source, files in self.listing.skipped.items()}
        for bundle, receipt in zip(bundles, job.map(ingest, calls, "bytes"), strict=True):
            name = bundle[0][0].source
            counts[name].add(unreadable=receipt["unreadable"], dropped=receipt["dropped"])
            unknown[name] += receipt["unknown"]
            problems[name] += receipt["problems"]
            for piece in receipt["pieces"]:
                pieces.append(Piece(name, **piece))
                counts[name].add(piece["kept"], piece["kept_bytes"])
        storage.write_json(f"{job.folder}/unreadable.json", {"records": problems, "files": unknown})
        warnings = [
            line for name in counts for line in self._warnings(name, counts[name], problems[name], unknown[name])
        ]
        stats = funnel_stats(self.name, counts)
        stats["warnings"] += warnings
        return self.output(job, pieces, stats)

    def _spans(self, job: Job) -> Iterator[tuple[Entry, Span]]:
        large = [e for e in self.listing.entries if e.file.size > SPAN_BYTES and storage.is_seekable(e.file.url)]
        calls = [Call([self.version, e.file.name, e.content], (e.file, SPAN_BYTES), e.file.size) for e in large]
        cuts = dict(zip(large, job.map(_cut, calls, "bytes scanned"), strict=True))
        for entry in self.listing.entries:
            for bounds in cuts.get(entry, [()]):
                yield entry, Span(entry.file, *bounds)

    def _warnings(self, source: str, count: Count, problems: list[str], unknown: list[str]) -> Iterator[str]:
        if count.unreadable:
            share = f"{count.unreadable:,} of {count.unreadable + count.kept:,} records"
            message = f"sources.{source}: {share} are unreadable. The first is {problems[0]}."
            if count.unreadable > count.kept:
                raise Mistake(message)
            yield message
        elif not count.kept and not count.dropped:
            raise Mistake(f"sources.{source} is empty: there are no documents in {self.recipe.sources[source].path}.")
        if unknown:
            files = len(self.listing.skipped[source]) + count.dropped["unknown_kind"]
            yield f"sources.{source}: left out {files:,} files of unknown kinds, such as {', '.join(unknown[:5])}."


def _cut(file: File, size: int) -> list[tuple[int, int | None, int]]:
    return [(span.start, span.stop, span.first) for span in READERS[file.extension].cut(file, size)]


def _bundles(spans: Iterator[tuple[Entry, Span]]) -> Iterator[Bundle]:
    """Small files that arrived together share a task. Their names decide where a bundle ends, so that a
    changed file disturbs few others."""
    bundle: Bundle = []
    filled, batch = 0, None
    for entry, span in spans:
        small = not (span.start or span.stop) and entry.file.size < _SMALL_BYTES
        boundary = int(storage.digest(entry.file.name), 16) % _BUNDLE_FILES == 0
        if bundle and (not small or boundary or filled > 4 * _SMALL_BYTES or batch != (entry.source, entry.arrival)):
            yield bundle
            bundle, filled = [], 0
        bundle.append((entry, span))
        filled, batch = filled + entry.file.size, (entry.source, entry.arrival) if small else None
    if bundle:
        yield bundle

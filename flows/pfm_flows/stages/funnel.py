"""What the data stages share: their counts, their list of pieces, and their export."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.pieces import Piece
from pfm_flows.stages.job import Job
from pfm_flows.stages.stage import Output, Stage
from pfm_flows.workspace import Artifact


@dataclass
class Count:
    kept: int = 0
    kept_bytes: int = 0
    unreadable: int = 0
    dropped: Counter[str] = field(default_factory=Counter)

    def add(self, kept: int = 0, kept_bytes: int = 0, unreadable: int = 0, dropped: Mapping[str, int] = {}) -> None:
        self.kept += kept
        self.kept_bytes += kept_bytes
        self.unreadable += unreadable
        self.dropped += Counter(dropped)

    def stats(self) -> dict[str, Any]:
        return {
            "documents_in": self.kept + self.dropped.total() + self.unreadable,
            "documents_out": self.kept,
            "dropped": dict(self.dropped.most_common()),
            "unreadable": self.unreadable,
            "bytes": self.kept_bytes,
        }


def funnel_stats(stage: str, counts: Mapping[str, Count]) -> dict[str, Any]:
    """Totals and each source's counts. Fails if nothing is left, and warns if little of a source is."""
    total, warnings = Count(), []
    for source, count in counts.items():
        total.add(**vars(count))
        if count.dropped.total() > count.kept:
            seen = count.kept + count.dropped.total()
            warnings.append(f"{stage} kept only {count.kept:,} of {seen:,} documents of '{source}' ({_why(count)}).")
    if not total.kept_bytes:
        cause = f"it dropped {_why(total)}" if total.dropped else "the sources hold no text"
        raise Mistake(f"The corpus is empty after {stage}: {cause}.")
    return total.stats() | {"sources": {name: count.stats() for name, count in counts.items()}, "warnings": warnings}


def _why(count: Count) -> str:
    return ", ".join(f"{number:,} as '{reason}'" for reason, number in count.dropped.most_common(3))


def with_receipts(pieces: Sequence[Piece], receipts: Sequence[dict[str, Any]]) -> list[Piece]:
    return [
        replace(piece, **{name: value for name, value in receipt.items() if name in vars(piece)})
        for piece, receipt in zip(pieces, receipts, strict=True)
    ]


class DocumentStage(Stage):
    """A stage whose output is a list of pieces."""

    def output(self, job: Job, pieces: Sequence[Piece], stats: dict[str, Any]) -> Output:
        listed = [vars(piece) for piece in pieces]
        storage.write_json(f"{job.folder}/pieces.json", listed)
        return Output(storage.digest([(piece.source, piece.documents, piece.verdicts) for piece in pieces]), stats)

    def judged(
        self, job: Job, before: Sequence[Piece], pieces: Sequence[Piece], receipts: Sequence[dict[str, Any]]
    ) -> Output:
        """The output, given a receipt of new verdicts for each piece. Samples show the text as it was `before`."""
        from pfm_core.corpus.fates import sample_documents

        counts = {source: Count() for source in self.recipe.sources}
        samples: dict[str, dict[str, list[dict[str, str]]]] = {source: {} for source in self.recipe.sources}
        for piece, receipt in zip(before, receipts, strict=True):
            counts[piece.source].add(receipt["kept"], receipt["kept_bytes"], dropped=receipt["dropped"])
            if new := receipt["samples"].keys() - samples[piece.source].keys():
                rows = {reason: receipt["samples"][reason] for reason in sorted(new)}
                samples[piece.source] |= sample_documents(job.store, piece, rows)
        storage.write_json(f"{job.folder}/samples.json", samples)
        return self.output(job, with_receipts(pieces, receipts), funnel_stats(self.name, counts))

    def export(self, artifact: Artifact, destination: str) -> None:
        from pfm_core.corpus.export import export_documents

        if os.path.exists(destination) and any(
            os.path.realpath(entry.file.url) == os.path.realpath(destination) for entry in self.listing.entries
        ):
            raise Mistake(f"{destination} is one of the recipe's input files. Choose another name.")
        export_documents(self.workspace.store, artifact.pieces(), destination)

"""Drop contaminated and duplicate documents across all sources, and decide what is held out."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pfm_core import storage
from pfm_core.corpus.readers import READERS
from pfm_core.errors import Mistake
from pfm_core.files import content_hashes, one_file
from pfm_core.pieces import Piece
from pfm_core.redaction import redacted
from pfm_flows.stages.exclusion import excluded_names, marks_of, signatures_of
from pfm_flows.stages.funnel import DocumentStage, with_receipts
from pfm_flows.stages.job import Call, Job
from pfm_flows.stages.stage import Inputs, Output, file_digest

if TYPE_CHECKING:
    from pfm_core.corpus.dedup import Group

GROUP_DOCUMENTS = 100_000  # that a task of a shuffle reads, and that a partition receives
_REASONS = ("excluded", "contaminated", "exact_duplicate", "near_duplicate", "all_repeated")

Receipts = list[dict[str, Any]]


class Dedup(DocumentStage):
    name = "dedup"
    needs = ("filter",)

    @property
    def tasks(self) -> dict[str, str]:
        """The files to decontaminate against, each by as much of its path as tells them apart."""
        urls = self.recipe.dedup.decontaminate
        shared = os.path.commonprefix(list(map(redacted, urls))).rfind("/") + 1
        return {redacted(url)[shared:]: url for url in urls}

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        return self.recipe.dedup.model_dump() | {"decontaminate": list(self.tasks)}

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        return {name: value for name, value in self.settings(inputs).items() if name not in ("ngram", "min_repeat")}

    def outside_inputs(self) -> dict[str, str]:
        digests = (file_digest(f"dedup.decontaminate ({name})", url) for name, url in self.tasks.items())
        names, purged = excluded_names(self.recipe), self.workspace.purged()
        takedowns = {"exclude": any(names) and names, "what has been purged": purged}
        found = {name: digest for each in digests for name, digest in each.items()}
        return found | {name: storage.digest(listed) for name, listed in takedowns.items() if listed}

    def check(self, inputs: Inputs) -> None:
        for url in self.tasks.values():
            if one_file(url).extension not in READERS:
                raise Mistake(f"dedup.decontaminate: cannot read {url}. pfm reads {', '.join(READERS)}.")

    def run(self, job: Job) -> Output:
        settings, stats = self.recipe.dedup, dict[str, Any]()
        filtered = pieces = [replace(piece, signals=()) for piece in job.inputs["filter"].pieces()]
        tables = [piece.documents for piece in pieces]
        signatures = signatures_of(job, tables, [piece.rows for piece in pieces])
        if marks := marks_of(job, self.recipe, tables, signatures):
            pieces = with_receipts(pieces, self._exclude(job, pieces, signatures, marks))
        elif any(excluded_names(self.recipe)):
            job.terminal.warn("exclude names no document of this corpus.")
        if self.tasks:
            receipts = self._decontaminate(job, pieces)
            hits = zip(*(receipt["hits"] for receipt in receipts), strict=True)
            stats["contaminated_by"] = dict(zip(self.tasks, map(sum, hits), strict=True))
            pieces = with_receipts(pieces, receipts)
        receipts = self._deduplicate(job, pieces, signatures)
        for unit, separator in (("paragraphs", "\n\n"), ("lines", "\n")):
            if getattr(settings, unit):
                receipts = self._remove_repeats(job, pieces := with_receipts(pieces, receipts), separator)
                stats[f"{unit}_removed"] = sum(receipt["removed"] for receipt in receipts)
        for receipt, key in itertools.product(receipts, ("dropped", "samples")):  # verdicts repeat the filter's
            receipt[key] = {reason: value for reason, value in receipt[key].items() if reason in _REASONS}
        for receipt in receipts:
            receipt["samples"].pop("excluded", None)  # samples get passed around
        output = self.judged(job, filtered, pieces, receipts)
        return replace(output, stats=output.stats | stats)

    def _exclude(self, job: Job, pieces: Sequence[Piece], signatures: Sequence[str], marks: str) -> Receipts:
        from pfm_core.corpus.exclusion import exclude

        wanted = (marks, self.recipe.dedup.threshold)
        calls = [
            Call([self.version, piece.verdicts, signed, wanted], (job.store, piece, signed, *wanted), piece.rows)
            for piece, signed in zip(pieces, signatures, strict=True)
        ]
        return job.map(exclude, calls, "documents searched")

    def _decontaminate(self, job: Job, pieces: Sequence[Piece]) -> Receipts:
        from pfm_core.corpus.decontamination import decontaminate, index_task

        n, files = self.recipe.dedup.ngram, [one_file(url) for url in self.tasks.values()]
        calls = [Call([self.version, file.name, content_hashes([file]), n], (job.store, file, n), 1) for file in files]
        tasks = job.map(index_task, calls, "tasks")
        calls = [Call([self.version, p.documents, p.verdicts, tasks], (job.store, p, tasks), p.rows) for p in pieces]
        return job.map(decontaminate, calls, "documents searched")

    def _deduplicate(self, job: Job, pieces: Sequence[Piece], signed: Sequence[str]) -> Receipts:
        import numpy as np

        from pfm_core.corpus import dedup

        settings, submit, scatter = self.recipe.dedup, job.cluster.submit, job.cluster.scatter
        groups = _groups(job, pieces, signed)
        starts, partitions = np.cumsum([0, *(piece.rows for piece in pieces)]), _partitions(groups)
        limit = dedup.held_out_limit(int(starts[-1]))

        job.terminal.note("comparing")
        entries = [scatter(partitions, dedup.bucket, group, settings, partitions) for group in groups]
        pairs = [submit(dedup.pair, *partition) for partition in zip(*entries, strict=True)]
        wanted = submit(dedup.candidates, *pairs)
        signatures = [submit(dedup.gather, group, wanted, settings.keep) for group in groups]
        resolved = submit(dedup.resolve, settings, limit, wanted, pairs, signatures)
        corpus = [job.cluster.connect().put(each) for each in (starts, tuple(piece.documents for piece in pieces))]
        decided = job.cluster.get([submit(dedup.decide, group, limit, resolved, *corpus) for group in groups])
        return list(itertools.chain(*decided))

    def _remove_repeats(self, job: Job, pieces: Sequence[Piece], separator: str) -> Receipts:
        import numpy as np

        from pfm_core.corpus import repeats

        groups, scatter = _groups(job, pieces, [""] * len(pieces)), job.cluster.scatter
        firsts, partitions = np.array([group.first for group in groups]), _partitions(groups)
        job.terminal.note("finding repeats")
        shortest = self.recipe.dedup.min_repeat
        found = [scatter(partitions, repeats.occurrences, group, separator, shortest, partitions) for group in groups]
        later = [scatter(len(groups), repeats.later, firsts, *partition) for partition in zip(*found, strict=True)]
        removed = [
            job.cluster.submit(repeats.remove, group, separator, *parts)
            for group, *parts in zip(groups, *later, strict=True)
        ]
        return list(itertools.chain(*job.cluster.get(removed)))


def _groups(job: Job, pieces: Sequence[Piece], signatures: Sequence[str]) -> list["Group"]:
    from pfm_core.corpus.dedup import Group

    size = max(GROUP_DOCUMENTS, sum(piece.rows for piece in pieces) // 2000)
    starts = itertools.accumulate((piece.rows for piece in pieces), initial=0)
    numbered = zip(starts, zip(pieces, signatures, strict=True), strict=False)
    runs = (list(run) for _, run in itertools.groupby(numbered, lambda each: each[0] // size))
    return [Group(job.store, [member for _, member in run], run[0][0]) for run in runs]


def _partitions(groups: Sequence["Group"]) -> int:
    """Each group sends each partition an object, so their product has to stay near a million."""
    return min(len(groups), 512)

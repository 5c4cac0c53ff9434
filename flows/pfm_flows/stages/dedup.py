"""Drop duplicates across all sources, and decide what is held out."""

import itertools
from collections import Counter
from typing import Any

from pfm_flows.stages.funnel import DocumentStage
from pfm_flows.stages.job import Call, Job
from pfm_flows.stages.stage import Inputs, Output

GROUP_DOCUMENTS = 250_000  # that a task of the shuffle reads, and that a partition receives


class Dedup(DocumentStage):
    name = "dedup"
    needs = ("filter",)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        return self.recipe.dedup.model_dump()

    def run(self, job: Job) -> Output:
        import numpy as np

        from pfm_core.corpus import dedup

        pieces, settings, submit = job.inputs["filter"].pieces(), self.recipe.dedup, job.cluster.submit
        calls = [Call([self.version, p.documents], (job.store, p.documents), p.rows) for p in pieces]
        signed = zip(pieces, job.map(dedup.store_signatures, calls, "documents"), strict=True)

        starts = np.cumsum([0, *(piece.rows for piece in pieces)])
        groups = []
        for _, run in itertools.groupby(zip(starts, signed, strict=False), lambda it: it[0] // GROUP_DOCUMENTS):
            firsts, members = zip(*run, strict=True)
            groups.append(dedup.Group(job.store, members, int(firsts[0])))
        partitions = min(max(2, len(groups)), 512)
        limit = dedup.held_out_limit(int(starts[-1]))

        job.terminal.note("comparing")
        entries = [submit(dedup.bucket, group, settings, partitions, num_returns=partitions) for group in groups]
        pairs = [submit(dedup.pair, *partition) for partition in zip(*entries, strict=True)]
        wanted = submit(dedup.candidates, *pairs)
        signatures = [submit(dedup.gather, group, wanted) for group in groups]
        resolved = submit(dedup.resolve, settings, limit, wanted, pairs, signatures)
        corpus = [job.cluster.connect().put(each) for each in (starts, tuple(piece.documents for piece in pieces))]
        decided = job.cluster.get([submit(dedup.decide, group, limit, resolved, *corpus) for group in groups])

        receipts = list(itertools.chain(*decided))
        for receipt in receipts:  # the verdicts repeat the filter's
            reasons = Counter(receipt["dropped"])
            receipt["dropped"] = {reason: reasons[reason] for reason in dedup.REASONS}
        return self.judged(job, pieces, receipts)

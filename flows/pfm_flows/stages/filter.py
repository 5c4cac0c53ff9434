"""Drop junk. Signals are cached apart from verdicts, so other rules measure nothing again."""

from typing import Any

from pfm_flows.stages.funnel import DocumentStage
from pfm_flows.stages.job import Call, Job
from pfm_flows.stages.stage import Inputs, Output


class Filter(DocumentStage):
    name = "filter"
    needs = ("ingest",)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        return {
            name: (source.filter or self.recipe.filter).model_dump() for name, source in self.recipe.sources.items()
        }

    def run(self, job: Job) -> Output:
        from pfm_core.corpus.filtering import judge, store_signals

        pieces, settings = job.inputs["ingest"].pieces(), self.settings(job.inputs)
        calls = [Call([self.version, p.documents], (job.store, p.documents), p.kept_bytes) for p in pieces]
        signals = job.map(store_signals, calls, "bytes")
        calls = [
            Call([self.version, table, preset], (job.store, table, preset), piece.rows)
            for piece, table in zip(pieces, signals, strict=True)
            for preset in [settings[piece.source]["preset"]]
        ]
        return self.judged(job, pieces, job.map(judge, calls, "documents"))

"""Judge each document. Signals are cached apart from verdicts, so a new threshold measures nothing again."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pfm_core import storage
from pfm_core.corpus import settings as corpus
from pfm_core.corpus.readers import READERS
from pfm_core.errors import Mistake, suggest
from pfm_core.files import File, content_hashes, find_files
from pfm_core.models import origin
from pfm_core.plugins import load_function
from pfm_flows.stages.exclusion import entries
from pfm_flows.stages.funnel import DocumentStage
from pfm_flows.stages.job import Call, Job
from pfm_flows.stages.stage import Inputs, Output, file_digest

# A module of `pfm_core.corpus.filters`, what decides its signals besides the documents, and its arguments.
Measure = tuple[str, Any, dict[str, Any]]


class Filter(DocumentStage):
    name = "filter"
    needs = ("ingest",)

    @property
    def filters(self) -> dict[str, corpus.Filter]:
        return {source: self.recipe.filter_of(source) for source in self.recipe.sources}

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        return {
            source: {
                "thresholds": own.thresholds_in_force,
                "languages": own.wanted_languages,
                "c4": own.cleaning and own.cleaning.model_dump(),
                "redact": own.redacts,
                "lists": {name: listed for name, listed in _lists(own) if isinstance(listed, list)},
                "url_field": self.recipe.sources[source].url_field,
                "label": own.quality and own.quality.label,
                "function": own.function and own.function.rpartition(":")[2],
            }
            for source, own in self.filters.items()
        }

    def outside_inputs(self) -> dict[str, str]:
        return {
            f"{what} (for {source})": digest
            for source, own in self.filters.items()
            for what, digest in _file_digests(own).items()
        }

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        return {
            source: {"rules": "+".join(own.rule_sets) or "none", "pii": "redact" if own.redacts else "keep"}
            for source, own in self.filters.items()
        }

    def check(self, inputs: Inputs) -> None:
        for own in self.filters.values():
            if own.languages:
                from pfm_core.corpus.filters.language import known_languages

                known = known_languages()
                if unknown := sorted(set(own.languages) - set(known)):
                    raise Mistake(
                        f"filter.languages: no language has the code '{unknown[0]}'. {suggest(unknown[0], known)}"
                    )
            if own.function:
                load_function(**_function(own.function), setting="filter.function")

    def run(self, job: Job) -> Output:
        from pfm_core.corpus.filters.verdicts import edit, judge, measure

        originals, filters = job.inputs["ingest"].pieces(), self.filters
        pieces = [replace(piece, original=piece.documents) for piece in originals]
        edits = {
            index: Call([self.version, piece.documents, repr(own.cleaning), own.redacts], arguments, piece.kept_bytes)
            for index, piece in enumerate(pieces)
            if (own := filters[piece.source]).cleaning or own.redacts
            for arguments in [(job.store, piece.documents, own.cleaning, own.redacts)]
        }
        for index, edited in zip(edits, job.map(edit, list(edits.values()), "bytes edited"), strict=True):
            pieces[index] = replace(pieces[index], documents=edited["documents"], signals=(edited["signals"],))

        measures = {source: list(self._measures(job, source)) for source in filters}
        owners, calls = [], []
        for index, original in enumerate(originals):
            for name, key, arguments in measures[original.source]:
                documents = (pieces[index] if name == "fineweb" else original).documents
                owners.append(index)
                calls.append(
                    Call(
                        [self.version, documents, name, key],
                        (job.store, documents, name, arguments),
                        original.kept_bytes,
                    )
                )
        for index, table in zip(owners, job.map(measure, calls, "bytes measured"), strict=True):
            pieces[index] = replace(pieces[index], signals=(*pieces[index].signals, table))

        thresholds = {source: own.thresholds_in_force for source, own in filters.items()}
        calls = [
            Call([self.version, p.signals, thresholds[p.source]], (job.store, p.signals, thresholds[p.source]), p.rows)
            for p in pieces
        ]
        return self.judged(job, originals, pieces, job.map(judge, calls, "documents"))

    def _measures(self, job: Job, source: str) -> Iterator[Measure]:
        own = self.recipe.filter_of(source)
        rule_sets, digests = set(own.rule_sets), _file_digests(own)
        yield "junk", None, {}
        if rule_sets & {"language", "gopher_quality"}:
            yield "language", own.wanted_languages, {"wanted": own.wanted_languages}
        if rule_sets & {"gopher_repetition", "gopher_quality"}:
            yield "gopher", None, {}
        if "fineweb" in rule_sets:
            yield "fineweb", None, {}
        if "urls" in rule_sets:
            from pfm_core.corpus.filters.urls import store_list

            lists = {
                name: store_list(job.store, entries(f"filter.{name}", listed)) if listed else None
                for name, listed in _lists(own)
            }
            lists["field"] = self.recipe.sources[source].url_field
            yield "urls", lists, {"store": job.store, **lists}
        if own.quality and own.quality.model:
            model = {"version": digests["the file in filter.quality.model"], "label": own.quality.label}
            yield "quality", model, {"store": job.store, "model": job.sharing.location(own.quality.model), **model}
        elif own.quality:
            from pfm_core.corpus.filters.quality import train_classifier

            examples = [_example_files(own.quality, name) for name in ("good", "bad")]
            call = Call([self.version, *map(content_hashes, examples)], (job.store, *examples), 1)
            [weights] = job.map(train_classifier, [call], "classifiers")
            yield "quality", weights, {"store": job.store, "weights": weights}
        if own.perplexity:
            version = digests["the model in filter.perplexity"]
            yield "perplexity", version, {"model": job.sharing.location(own.perplexity), "version": version}
        if own.function:
            function = _function(own.function)
            yield "function", [storage.digest(function["source"]), function["name"]], function


def _lists(own: corpus.Filter) -> list[tuple[str, list[str] | str | None]]:
    return [("block", own.block), ("allow", own.allow)]


def _function(setting: str) -> dict[str, Any]:
    file, _, name = setting.rpartition(":")
    return {"source": storage.read(file), "file": file, "name": name}


def _example_files(quality: corpus.Quality, name: str) -> list[File]:
    try:
        if files := [file for file in find_files(getattr(quality, name)) if file.extension in READERS]:
            return files
        raise Mistake(f"pfm reads none of the files at {getattr(quality, name)}.")
    except Mistake as error:
        raise Mistake(f"filter.quality.{name}: {error}") from None


def _file_digests(own: corpus.Filter) -> dict[str, str]:
    files = dict(_lists(own)) | {
        "quality.model": own.quality and own.quality.model,
        "function": own.function and own.function.rpartition(":")[0],
    }
    digests: dict[str, str] = {}
    for name, url in files.items():
        digests |= file_digest(f"filter.{name}", url) if isinstance(url, str) else {}
    if own.perplexity:
        if (found := origin.read_architecture(own.perplexity).family) != "ngram":
            raise Mistake(f"filter.perplexity: {own.perplexity} is a {found} model, and should be an ngram one.")
        digests["the model in filter.perplexity"] = origin.pin(own.perplexity, origin.MODEL)[1]
    for name in ("good", "bad") if own.quality and own.quality.good else ():
        assert own.quality
        digests[f"the files in filter.quality.{name}"] = storage.digest(
            content_hashes(_example_files(own.quality, name))
        )
    return digests

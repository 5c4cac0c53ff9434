"""Pretrain a model that is counted on Ray, and then fitted on one machine's CPUs."""

import functools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.models.origin import read_tokenizer
from pfm_core.pieces import read_table
from pfm_flows.stages.course import Course
from pfm_flows.stages.job import Job
from pfm_flows.stages.pretrain import Pretrain
from pfm_flows.stages.stage import Inputs, Output
from pfm_flows.workspace import key_of

if TYPE_CHECKING:
    from pfm_core.counting.chunks import Chunk
    from pfm_core.counting.fitting import Fitting

_PARTITIONS = 512  # at most


class Count(Pretrain):
    def course(self, inputs: Inputs) -> Course:
        architecture, recipe = self.new_architecture(inputs), self.recipe
        return Course.counting(architecture, recipe.pretrain, self.sizes(inputs), self.weights, recipe.seed)

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        course = self.course(inputs)
        own, objective = course.architecture, course.objective.model_dump(exclude_none=True)
        if own.order:
            return {"model": {"family": own.family, "order": own.order}, "objective": objective}
        return {
            "model": {"family": own.family, "width": own.width},
            "objective": objective,
            "learning_rate": course.schedule.learning_rate,
            "seed": course.seed,
        } | ({} if course.objective.method.reads_once else {"tokens": course.tokens, "phases": course.phases_by_token})

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        shown = {key: value for key, value in self.settings(inputs).items() if key != "phases"}
        return shown | {"epochs": self.course(inputs).epochs}

    def check(self, inputs: Inputs) -> None:
        self.check_tokenizer(self.course(inputs))

    def head_start(self, inputs: Inputs, identity: dict[str, Any], folder: str) -> str | None:
        return None

    def run(self, job: Job) -> Output:
        from pfm_core.counting.chunks import chunks_of
        from pfm_core.counting.fitting import Fitting

        settings, course, started = self.recipe.pretrain, self.course(job.inputs), time.monotonic()
        self.listing.freeze(self.recipe, key_of(job.identity))
        self.lineage(job, course).write(job.folder)
        if read_tokenizer(tokenizer := job.inputs["tokenizer"].path).vocab_size < 6:
            raise Mistake("The corpus has too few words that recur. Add text, or lower tokenizer.min_count.")
        chunks = chunks_of(job.store, read_table(f"{job.inputs['shard'].path}/row_groups.parquet"))
        cpus = min(job.cluster.resources().cpus.values())
        fitting = Fitting(
            architecture=course.architecture,
            tokenizer=tokenizer,
            objective=course.objective,
            schedule=course.schedule,
            tokens=job.inputs["shard"].stats["tokens"] if course.objective.method.reads_once else course.tokens,
            seed=course.seed,
            placement=settings,
            threads=min(cpus, settings.workers.max if settings.workers else cpus),
            folder=job.folder,
        )
        fit = {"ngram": _ngrams, "glove": _glove, "word2vec": _word2vec}[course.architecture.family]
        files, stats = fit(job, fitting, chunks, course)

        ignored = course.objective.method.reads_once and (
            settings.tokens or settings.phases or set(self.weights.values()) != {1}
        )
        warning = f"{course.architecture.family} counts each document once, so tokens, weights and phases don't apply."
        stats |= {
            "train_seconds": max(stats.get("train_seconds", 0), time.monotonic() - started),
            "tokens": fitting.tokens,
            "epochs": course.epochs,
            "continued_from": None,
            "rollbacks": [],
            "warnings": [warning] if ignored else [],
            "device": "cpu",
            "workers": fitting.threads,
        }
        return Output.of_folder(files, stats)

    def tidy(self, job: Job) -> None:
        self.listing.thaw(self.recipe, key_of(job.identity))
        for name in ("checkpoints", "counts"):
            storage.remove(f"{job.folder}/{name}")


def _shuffle(job: Job, chunks: Sequence["Chunk"], count: Callable[..., Any], *arguments: Any) -> list[list[Any]]:
    """For each partition, references to its parts. There are as many partitions as chunks, up to a limit."""
    partitions = min(len(chunks), _PARTITIONS)
    parts = [job.cluster.scatter(partitions, count, chunk, *arguments, partitions) for chunk in chunks]
    return list(map(list, zip(*parts, strict=True)))


def _reduce(job: Job, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
    """References to the results, once all are there."""
    job.terminal.note("counting")
    references = [job.cluster.submit(function, *arguments) for arguments in calls]
    for done in range(1, len(references) + 1):
        job.cluster.connect().wait(references, num_returns=done, fetch_local=False)
        job.terminal.progress(done, len(references), "partitions")
    return references


def _ngrams(job: Job, fitting: "Fitting", chunks: Sequence["Chunk"], course: Course) -> Any:
    from pfm_core.counting import kneser_ney

    tokenizer, held_out = read_tokenizer(fitting.tokenizer), f"{job.inputs['shard'].path}/held_out.parquet"
    parts = _shuffle(job, chunks, kneser_ney.windows, fitting.architecture.order, (tokenizer.bos_id, tokenizer.eos_id))
    levels = _reduce(job, kneser_ney.count, ((each, tokenizer.bos_id, fitting.objective.prune) for each in parts))
    job.terminal.note("writing the model")
    return job.cluster.get(job.cluster.submit(kneser_ney.fit, fitting, levels, held_out))


def _glove(job: Job, fitting: "Fitting", chunks: Sequence["Chunk"], course: Course) -> Any:
    from pfm_core.counting import glove, pairs

    unknown_id, settings = read_tokenizer(fitting.tokenizer).unknown_id, fitting.objective
    parts = _shuffle(job, chunks, pairs.co_occurrences, settings.window, unknown_id)
    calls = ((each, f"{job.folder}/counts/{number}", fitting.seed) for number, each in enumerate(parts))
    schedule = replace(fitting.schedule, steps=(settings.iterations or 1) * len(parts))
    arguments = replace(fitting, schedule=schedule), _reduce(job, glove.store_counts, calls)
    return job.watch(glove.fit, *arguments, cpus=fitting.threads, unit="steps")


def _word2vec(job: Job, fitting: "Fitting", chunks: Sequence["Chunk"], course: Course) -> Any:
    from pfm_core.counting import pairs, word2vec
    from pfm_core.shards.mixture import Mixture

    calls = [(chunk, fitting.architecture.vocab_size) for chunk in chunks]
    counts = sum(each for _, each in job.cluster.each(pairs.word_counts, calls))
    parts = _shuffle(job, chunks, pairs.neighbours) if fitting.objective.phrases else []
    phrases = _reduce(job, word2vec.find_phrases, ((each, counts, fitting.tokenizer) for each in parts))
    listing = f"{job.inputs['shard'].path}/row_groups.parquet"
    mixture = functools.partial(Mixture, job.store, listing, course.phases, course.context, course.seed)
    return job.watch(word2vec.fit, fitting, mixture, counts, phrases, cpus=fitting.threads, unit="steps")

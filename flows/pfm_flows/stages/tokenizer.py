"""Train the tokenizer on a sample of every source, or take a model's."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.models import origin
from pfm_core.pieces import Piece
from pfm_core.redaction import redacted
from pfm_flows.listing import Listing
from pfm_flows.stages.job import Job
from pfm_flows.stages.stage import Inputs, Output, Stage
from pfm_flows.workspace import Artifact

SAMPLE_BYTES_PER_TOKEN = 2000  # of the vocabulary
_SAMPLE_BYTES = 200 << 20
_SAMPLE_PIECES = 128  # of each source
_MEASURED_CHARACTERS = 1 << 20  # of each source
_MOST_WORDS = 400_000
_DEFAULT_SIZES = ((1e10, 32768), (1e9, 16384), (3e7, 8192), (1e6, 4096), (0, 1024))  # from so many bytes on


def estimated_bytes(listing: Listing) -> dict[str, int]:
    """Each source's text before it has been read. Compression shrinks text about three times."""
    sizes: dict[str, int] = {}
    for entry in listing.entries:
        factor = 3 if entry.file.compression else 1.7 if entry.file.extension == ".parquet" else 1
        sizes[entry.source] = sizes.get(entry.source, 0) + int(entry.file.size * factor)
    return sizes


class Tokenizer(Stage):
    name = "tokenizer"
    version = 2

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.borrowed else ("dedup",)

    @property
    def borrowed(self) -> str | None:
        return self.recipe.tokenizer.origin or self.recipe.pretrain.origin

    @functools.cached_property
    def pinned(self) -> tuple[str, str]:
        return origin.pin(str(self.borrowed), origin.TOKENIZER)

    def kept(self) -> Artifact | None:
        """A new tokenizer would make every token new, and would not fit the model that is trained on."""
        if self.borrowed or self.recipe.on_new_data == "retrain":
            return None
        continuing = self.recipe.on_new_data == "continue"
        last = (
            self.occasion.production.artifact(self.name)
            if continuing
            else self.workspace.last_used(self.recipe.name, self.name)
        )
        asked = self.recipe.tokenizer_in_force()
        return last if last and asked.items() <= last.identity["settings"].items() else None

    def settings(self, inputs: Inputs) -> dict[str, Any]:
        if self.borrowed:
            return {}
        corpus = inputs["dedup"].stats["bytes"] if "dedup" in inputs else sum(estimated_bytes(self.listing).values())
        default = next(size for least, size in _DEFAULT_SIZES if corpus >= least)
        settings = self.recipe.tokenizer_in_force()
        if settings["kind"] == "word":  # a model without a softmax can afford every word that is not rare
            default = 2 * default if self.recipe.pretrain.model.sketch().is_neural else _MOST_WORDS
        return {"vocab_size": default} | settings

    def outside_inputs(self) -> dict[str, str]:
        return {"the tokenizer in `from`": self.pinned[1]} if self.borrowed else {}

    def forecast(self, inputs: Inputs) -> dict[str, Any]:
        if self.borrowed:
            return {"from": redacted(self.pinned[0])}
        if self.name in inputs:
            return dict(inputs[self.name].identity["settings"])
        last = self.workspace.last_used(self.recipe.name, self.name)
        return self.settings(inputs) | ({"to keep the last one": f"tokenizer: {{from: {last.path}}}"} if last else {})

    def run(self, job: Job) -> Output:
        if self.borrowed:
            tokenizer = origin.read_tokenizer(self.pinned[0])
            files, stats = tokenizer.files(), {"vocab_size": tokenizer.vocab_size}
        else:
            files, stats = self._train(job)
        return Output.of_folder(storage.write_folder(job.folder, files), stats)

    def _train(self, job: Job) -> tuple[dict[str, bytes], dict[str, Any]]:
        from pfm_core.corpus.splits import training_passages

        settings = self.settings(job.inputs)
        wanted = settings["vocab_size"]
        shares = list(_sample(job.inputs["dedup"].pieces(), min(SAMPLE_BYTES_PER_TOKEN * wanted, _SAMPLE_BYTES)))
        job.terminal.note(f"learning up to {wanted:,} tokens")
        passages = [job.cluster.submit(training_passages, job.store, piece, share) for piece, share in shares]
        sources = [piece.source for piece, _ in shares]
        files, stats = job.cluster.get(job.cluster.submit(_learn, passages, sources, settings))
        if stats["vocab_size"] < wanted and self.recipe.tokenizer.vocab_size and settings["kind"] != "word":
            raise Mistake(
                f"tokenizer.vocab_size: {wanted} is too large for this corpus, which gives a vocabulary of "
                f"{stats['vocab_size']}. Lower it, leave it out, or add more text."
            )
        return files, stats


def _sample(pieces: Sequence[Piece], budget: int) -> Iterator[tuple[Piece, float]]:
    """Pieces, and the share of each to read. A source counts by the root of its size, so small ones are heard."""
    sources: dict[str, list[Piece]] = {}
    for piece in pieces:
        if piece.kept_bytes:
            sources.setdefault(piece.source, []).append(piece)
    roots = {name: math.sqrt(sum(piece.kept_bytes for piece in members)) for name, members in sources.items()}
    for name, members in sources.items():
        chosen = members[:: math.ceil(len(members) / _SAMPLE_PIECES)]
        share = budget * roots[name] / sum(roots.values()) / sum(piece.kept_bytes for piece in chosen)
        yield from ((piece, share) for piece in chosen)


def _learn(
    passages: list[list[str]], sources: list[str], settings: dict[str, Any]
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """`passages` has a list for each of `sources`."""
    import pyarrow as pa

    from pfm_tokenizers import train_tokenizer

    if not any(text.strip() for text in itertools.chain(*passages)):
        raise Mistake("The corpus is empty: no text is left to train the tokenizer on.")
    tokenizer, ratios = train_tokenizer(itertools.chain(*passages), **settings), {}
    for source in dict.fromkeys(sources):
        texts = [text for some, name in zip(passages, sources, strict=True) if name == source for text in some]
        texts = texts[:: sum(map(len, texts)) // _MEASURED_CHARACTERS + 1]
        if tokens := len(tokenizer.encode_column(pa.array(texts, pa.large_string())).values):
            ratios[source] = round(len("".join(texts).encode()) / tokens, 2)
    return tokenizer.files(), {"vocab_size": tokenizer.vocab_size, "bytes_per_token": ratios}

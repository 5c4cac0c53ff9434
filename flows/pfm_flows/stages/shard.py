"""Tokenize the training documents into Parquet shards, and set held-out text aside."""

from collections.abc import Sequence
from typing import Any

from pfm_core import storage
from pfm_core.models.origin import read_tokenizer
from pfm_core.pieces import Piece, Store, parquet
from pfm_flows.stages.funnel import Count, funnel_stats
from pfm_flows.stages.job import Call, Job
from pfm_flows.stages.stage import Output, Stage


class Shard(Stage):
    name = "shard"
    version = 2
    needs = ("dedup", "tokenizer")

    def run(self, job: Job) -> Output:
        import pyarrow as pa

        pieces, tokenizer = ([piece for piece in job.inputs["dedup"].pieces() if piece.kept], job.inputs["tokenizer"])
        calls = [
            Call(
                [self.version, p.documents, p.verdicts, tokenizer.digest], (job.store, p, tokenizer.path), p.kept_bytes
            )
            for p in pieces
        ]
        receipts = job.map(_write_shard, calls, "bytes")

        counts = {source: Count() for source in self.recipe.sources}
        tokens = dict.fromkeys(self.recipe.sources, 0)
        row_groups, origins = [], []
        for piece, receipt in zip(pieces, receipts, strict=True):
            aside = {"held_out": receipt["held_out"], "near_held_out": receipt["withheld"]}
            counts[piece.source].add(piece.kept - sum(aside.values()), receipt["bytes"], dropped=aside)
            origin = {"source": piece.source, "piece": piece.original, "shard": receipt.get("shard")}
            origins.append(origin | {"tokens": sum(map(sum, receipt["row_groups"]))})  # with each document's start
            for number, (documents, length) in enumerate(receipt["row_groups"]):
                tokens[piece.source] += length
                place = {"source": piece.source, "shard": receipt["shard"], "row_group": number}
                row_groups.append(place | {"documents": documents, "tokens": length})

        stats = funnel_stats(self.name, counts)
        stats["tokens"] = sum(tokens.values())
        for source, length in tokens.items():
            stats["sources"][source]["tokens"] = length
            stats["sources"][source]["bytes_per_token"] = round(stats["sources"][source]["bytes"] / max(1, length), 2)
        tables = {
            "row_groups.parquet": pa.Table.from_pylist(row_groups),
            "held_out.parquet": _held_out(job.store, receipts),
        }
        storage.write_json(f"{job.folder}/origins.json", origins)
        digests = storage.write_folder(job.folder, {name: parquet(table) for name, table in tables.items()})
        return Output(digests["row_groups.parquet"], stats)  # more held-out text is no reason to train again


def _write_shard(store: Store, piece: Piece, tokenizer: str) -> dict[str, Any]:
    from pfm_core.shards.writing import write_shard

    return write_shard(store, piece, read_tokenizer(tokenizer))


def _held_out(store: Store, receipts: Sequence[dict[str, Any]]) -> Any:
    """The N documents with the smallest hashes are all in the N pieces that have the smallest."""
    from pfm_core.corpus import splits

    samples = sorted((receipt["least_hash"], receipt["sample"]) for receipt in receipts if "sample" in receipt)
    return splits.held_out_sample(store.get(name) for _, name in samples[: splits.HELD_OUT_DOCUMENTS])

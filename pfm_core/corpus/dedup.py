"""Find duplicates across all pieces, in steps that a cluster can spread out.

    bucket (per group) -> pair (per partition) -> gather (per group) -> resolve (once) -> decide (per group)

Documents are numbered in corpus order. One is dropped if an *earlier* one matches it, so that new
data never displaces a kept document. Only documents that share a bucket reach `resolve`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic_core import from_json

from pfm_core.corpus.filters.verdicts import store_verdicts
from pfm_core.corpus.settings import Dedup
from pfm_core.errors import Mistake
from pfm_core.fields import lookup
from pfm_core.pieces import Piece, Store

Array = NDArray[Any]

EXACT, NEAR = "exact_duplicate", "near_duplicate"
MIN_WORDS = 10  # a shorter text differs by what words leave out, as `a + b` does from `a - b`
_CHUNK = 1 << 16  # pairs compared at a time


@dataclass(frozen=True)
class Group:
    """Consecutive pieces, each with its table of signatures."""

    store: Store
    pieces: Sequence[tuple[Piece, str]]
    first: int  # the number of its first document

    def read(self) -> Iterator[tuple[Array, dict[str, Array], pa.Array]]:
        """Each piece's document numbers, signatures, and reasons from the filter."""
        first = self.first
        for piece, signatures in self.pieces:
            columns = signature_arrays(self.store.get(signatures))
            assert piece.verdicts, "dedup follows filter"
            yield np.arange(first, first + piece.rows), columns, self.store.column(piece.verdicts, "reason")
            first += piece.rows


def signature_arrays(table: pa.Table) -> dict[str, Array]:
    columns = {name: table[name].to_numpy() for name in ("bytes", "words", "normal")}
    for name, dtype in (("exact", np.uint64), ("minhash", np.uint8)):
        column = table[name].combine_chunks()
        flat = np.frombuffer(column.buffers()[1], np.uint8, len(column) * column.type.byte_width)
        columns[name] = flat.reshape(-1, column.type.byte_width).view(dtype)
    return columns


def store_signatures(store: Store, documents: str) -> str:
    from pfm_core.corpus.signatures import sign  # numba is slow to import, and the other steps need none

    table = store.get(documents)
    signatures = sign(table["text"].combine_chunks())
    if "normal" in table.column_names:  # of the text before the filter edited it
        signatures = signatures.drop_columns("normal").append_column("normal", table["normal"])
    return store.put("signatures", signatures, use_dictionary=False)


def held_out_limit(documents: int) -> int:
    """Documents whose `normal` hash is under this are held out: 1%, or up to 10% of a small corpus."""
    return int(2**64 * min(max(0.01, 8 / documents), 0.1)) if documents >= 20 else 0


def bands(minhash: Array, threshold: float) -> Array:
    """A number for each band. They are so narrow that a pair 0.1 above the threshold nearly always shares one."""
    count, width = (16, 8) if threshold >= 0.8 else (32, 6) if threshold >= 0.7 else (51, 5)
    padded = np.zeros((len(minhash), count, 8), np.uint8)
    padded[..., :width] = minhash[:, : count * width].reshape(-1, count, width)
    return padded.view(np.int64)[..., 0] * 0x2545F4914F6CDD1D + np.arange(count)


def alike(first: Array, second: Array, threshold: float) -> Array:
    """Whether pairs of MinHashes are that similar. One in 256 of the hashes that differ has the same 8 bits."""
    return np.asarray((first == second).mean(axis=1) >= threshold + (1 - threshold) / 256)


def partitioned(rows: Array, partitions: int) -> list[Array]:
    """Rows, split by the hash in their first column."""
    partition = (rows[:, 0] >> 32) % partitions
    order = np.argsort(partition)
    return np.split(rows[order], np.searchsorted(partition[order], np.arange(1, partitions)))


def bucket(group: Group, settings: Dedup, partitions: int) -> list[Array]:
    """(bucket, document) rows for each partition: one bucket per text, and one per band of its MinHash."""
    entries = []
    for numbers, columns, reasons in group.read():
        kept = reasons.is_null().to_numpy(zero_copy_only=False)
        entries.append(np.column_stack([columns["exact"][kept, 0].view(np.int64), numbers[kept]]))
        # Even without `near` dedup, the near-duplicates of held-out documents have to be found.
        long = np.flatnonzero(kept & (columns["words"] >= MIN_WORDS))
        long = long[np.unique(columns["exact"][long, 0], return_index=True)[1]]  # a copy is found by its text
        buckets = bands(columns["minhash"][long], settings.threshold)
        entries.append(np.column_stack([buckets.ravel(), np.repeat(numbers[long], buckets.shape[1])]))
    return partitioned(np.concatenate(entries), partitions)


def pair(*entries: Array) -> Array:
    """(earlier, later) candidates. A document meets its bucket's first and previous, so cost is linear."""
    rows = np.concatenate(entries)
    buckets, numbers = rows[np.lexsort((rows[:, 1], rows[:, 0]))].T
    followers = np.flatnonzero(buckets[1:] == buckets[:-1]) + 1
    firsts = np.searchsorted(buckets, buckets[followers])
    pairs = np.concatenate([numbers[np.column_stack([other, followers])] for other in (firsts, followers - 1)])
    pairs = pairs[np.lexsort(pairs.T)]
    distinct = np.diff(pairs, axis=0, prepend=-1).any(axis=1)
    return np.array(pairs[distinct & (pairs[:, 0] != pairs[:, 1])])


def candidates(*pairs: Array) -> Array:
    return np.unique(np.concatenate(pairs))


def gather(group: Group, wanted: Array, keep: str | None = None) -> dict[str, Array]:
    """The signatures of those of the sorted `wanted` documents that are in the group, and their `keep` field."""
    parts = []
    for (piece, _), (numbers, columns, _) in zip(group.pieces, group.read(), strict=True):
        rows = wanted[_among(wanted, numbers)] - numbers[0]
        parts.append({name: column[rows] for name, column in columns.items()})
        if keep:
            fields = group.store.column(piece.documents, "fields").take(rows).to_pylist()
            values = (lookup(from_json(each or "{}"), keep.removeprefix("-"), None) for each in fields)
            parts[-1]["keep"] = np.fromiter(values, object)
    return _joined(parts)


def _best(cluster: Array, values: Array, keep: str) -> Array:
    """For each document, the one of its cluster with the best value. Ties go to the earliest."""

    def order(index: int) -> tuple[float, str]:
        try:
            return float(values[index]), ""  # CSV holds numbers as text
        except (TypeError, ValueError):
            return math.inf, str(values[index])

    valued = [index for index, value in enumerate(values) if value not in (None, "")]
    if len(values) and not valued:
        raise Mistake(f"dedup.keep: none of the duplicates has a field '{keep.removeprefix('-')}'.")
    ranked = np.array([*sorted(valued, key=order, reverse=not keep.startswith("-")), *range(len(values))], int)
    return np.asarray(ranked[np.unique(cluster[ranked], return_index=True)[1]][cluster])


def resolve(
    settings: Dedup, limit: int, numbers: Array, pairs: Sequence[Array], signatures: Sequence[dict[str, Array]]
) -> dict[str, Array]:
    """Verify the candidates. For each of `numbers`: its survivor, and whether it is too like held-out text."""
    from scipy.sparse import coo_array, csgraph

    columns = _joined(signatures)
    earlier, later = np.searchsorted(numbers, np.concatenate(pairs)).T
    same = (columns["exact"][earlier] == columns["exact"][later]).all(axis=1)
    similar = np.minimum(columns["words"][earlier], columns["words"][later]) >= MIN_WORDS
    minhash = columns["minhash"]
    for start in range(0, len(similar), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        similar[chunk] &= alike(minhash[earlier[chunk]], minhash[later[chunk]], settings.threshold)

    def components(linked: Array) -> Array:
        links = coo_array((linked[linked], (earlier[linked], later[linked])), shape=(len(numbers),) * 2)
        return np.asarray(csgraph.connected_components(links, directed=False)[1])

    drop = same & settings.exact | similar & settings.near
    if settings.keep:
        survivor = _best(components(drop), columns["keep"], settings.keep)
    else:
        survivor = np.arange(len(numbers))
        np.minimum.at(survivor, later[drop], earlier[drop])
        while (survivor != survivor[survivor]).any():
            survivor = survivor[survivor]
    exact = (columns["exact"] == columns["exact"][survivor]).all(axis=1)
    exact[later[same]] = True
    exact &= settings.exact & (survivor != np.arange(len(numbers)))

    family = components(same | similar)
    held_out = (numbers[survivor] == numbers) & (columns["normal"] < limit)
    withheld = np.isin(family, family[held_out])
    return {"number": numbers, "survivor": numbers[survivor], "exact": exact, "withheld": withheld}


def decide(
    group: Group, limit: int, resolved: dict[str, Array], starts: Array, names: Sequence[str]
) -> list[dict[str, Any]]:
    """Store the verdicts of the group's pieces. `starts` and `names` locate all pieces of the corpus."""
    receipts = []
    for numbers, columns, filtered in group.read():
        ours = _among(resolved["number"], numbers)
        rows = resolved["number"][ours] - numbers[0]
        survivor = numbers.copy()
        survivor[rows] = resolved["survivor"][ours]
        unique = survivor == numbers

        reasons = filtered.to_numpy(zero_copy_only=False)
        reasons[~unique] = NEAR
        reasons[rows[resolved["exact"][ours]]] = EXACT
        reasons = pa.array(reasons, pa.string())
        splits = np.full(len(numbers), "train", object)
        splits[rows[resolved["withheld"][ours]]] = "withheld"
        splits[columns["normal"] < limit] = "held_out"
        home = np.searchsorted(starts, survivor, side="right") - 1
        verdicts = {
            "reason": reasons,
            "split": pa.array(splits, pa.string(), mask=reasons.is_valid().to_numpy(zero_copy_only=False)),
            "survivor_piece": pa.array(names, pa.string()).take(pa.array(home, mask=unique)),
            "survivor_row": pa.array(survivor - starts[home], mask=unique),
            "normal": columns["normal"],
        }
        receipts.append(store_verdicts(group.store, pa.table(verdicts), columns["bytes"]))
    return receipts


def _among(wanted: Array, numbers: Array) -> slice:
    """Where a piece's consecutive `numbers` are in the sorted `wanted`."""
    return slice(*np.searchsorted(wanted, [numbers[0], numbers[-1] + 1]))


def _joined(parts: Sequence[dict[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

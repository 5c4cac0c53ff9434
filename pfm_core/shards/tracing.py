"""Which documents a training step reads, and which steps read a document. Neither needs any tokens but lengths."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.shards.mixture import Mixture
from pfm_core.shards.packing import Array
from pfm_core.shards.stream import Stream


@dataclass(frozen=True)
class Layout:
    """A row group's documents in one epoch."""

    documents: pa.Table  # id, normal, tokens
    starts: Array  # of each, among the epoch's tokens
    stops: Array


def _layouts(stream: Stream) -> Any:
    read = functools.lru_cache(256)(lambda group: stream.documents(group, ["id", "normal", "tokens"]))

    def layout(epoch: int, group: int, start: int) -> Layout:
        documents = read(group)
        lengths = pc.list_value_length(documents["tokens"]).to_numpy().astype(np.int64) + 1
        order, stops = stream.shuffled(epoch, group, len(documents)), np.empty_like(lengths)
        stops[order] = start + lengths[order].cumsum()
        return Layout(documents, stops - lengths, stops)

    return layout


def documents_at(mixture: Mixture, places: range) -> Iterator[dict[str, Any]]:
    """Each stretch of a document in the sequences at `places`: its sequence, stream, id and tokens."""
    for stream, chosen, indices in mixture.locate(places):
        layout_of = _layouts(stream)
        for sequence, epoch, first in zip(chosen.tolist(), *stream.positions(indices).tolist(), strict=True):
            order, starts = stream.epoch(epoch)
            stop = first + mixture.context
            for place in range(np.searchsorted(starts, first, "right") - 1, np.searchsorted(starts[:-1], stop)):
                layout = layout_of(epoch, int(order[place]), int(starts[place]))
                rows = np.flatnonzero((layout.starts < stop) & (layout.stops > first))
                for row in rows[layout.starts[rows].argsort()]:
                    text = layout.starts[row] + 1  # after its boundary
                    tokens = layout.documents["tokens"][row].values[max(first - text, 0) : stop - text].to_pylist()
                    name = layout.documents["id"][row].as_py()
                    yield {"sequence": sequence, "stream": stream.source, "id": name, "tokens": tokens}


def places_of(mixture: Mixture, rows: Mapping[str, list[int]], sequences: int) -> Array:
    """Those of the first `sequences` places that hold some of the documents in these `rows` of each shard."""
    found = [np.empty(0, np.int64)]
    for number, stream in enumerate(mixture.streams):
        if not (groups := _by_group(stream, rows)):
            continue
        layout_of, drawn = _layouts(stream), int(mixture.drawn(np.array([sequences]))[number, 0])
        for epoch in range(-(-drawn // stream.epoch_size)):
            order, starts = stream.epoch(epoch)
            wanted: list[Array] = []
            for place in np.flatnonzero(np.isin(order, list(groups))):
                layout, ours = layout_of(epoch, int(order[place]), int(starts[place])), groups[order[place]]
                firsts, lasts = layout.starts[ours] // mixture.context, (layout.stops[ours] - 1) // mixture.context
                wanted += map(np.arange, firsts, lasts + 1)
            indices = stream.indices(epoch, np.unique(np.concatenate(wanted)))
            found.append(_places(mixture, number, indices[indices < drawn], sequences))
    return np.sort(np.concatenate(found))


def _by_group(stream: Stream, rows: Mapping[str, list[int]]) -> dict[int, Array]:
    """The stream's row groups that hold any of `rows`, each with their places in it."""
    listing = stream.listing.take(stream.rows)
    held = np.flatnonzero(pc.is_in(listing["shard"].cast(pa.string()), pa.array(list(rows), pa.string())))
    groups, first = {}, 0
    for group, entry in zip(held.tolist(), listing.take(held).to_pylist(), strict=True):
        first *= entry["row_group"] > 0  # a shard's row groups are listed together, and in order
        within = np.array(rows[entry["shard"]]) - first
        if len(within := within[(within >= 0) & (within < entry["documents"])]):
            groups[group] = within
        first += entry["documents"]
    return groups


def _places(mixture: Mixture, stream: int, indices: Array, limit: int) -> Array:
    """Where the stream's sequences of these numbers are drawn, by bisection."""
    low, high = np.zeros_like(indices), np.full_like(indices, limit)
    while (low < high).any():
        middle = (low + high) // 2
        reached = mixture.drawn(middle + 1)[stream] > indices
        low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
    return low

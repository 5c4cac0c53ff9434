"""Rows of packed documents: what a model reads, in training and in evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

IGNORE = -100  # the target of a position that isn't scored


@dataclass(frozen=True)
class Rows:
    """Each array is [rows, length]. A padding position is a document of its own, without a target."""

    ids: Array
    starts: Array  # true where a document begins
    targets: Array
    extras: Mapping[str, Array] = field(default_factory=dict)  # what else an objective knows of each position
    source: "Rows | None" = None  # for an encoder: the same number of documents in each row

    @staticmethod
    def of(ids: Array) -> "Rows":
        """A document in each row, and no targets."""
        return Rows(ids, np.broadcast_to(np.arange(ids.shape[1]) == 0, ids.shape), np.full(ids.shape, IGNORE))

    def positions(self) -> Array:
        """Each token's place in its document. A document that runs over from another row begins anew."""
        column = np.arange(self.ids.shape[1])
        return np.asarray(column - np.maximum.accumulate(np.where(self.starts, column, 0), axis=1))


def pack(documents: Sequence[Sequence[int]], targets: Sequence[Sequence[int]]) -> Rows:
    """Pack whole documents in order, in rows as long as the longest. Targets align with a document's end."""
    length = max(map(len, documents), default=1)
    places, row, column = [], 0, 0
    for document in documents:
        if column + len(document) > length:
            row, column = row + 1, 0
        places.append((row, column, column + len(document)))
        column += len(document)

    shape = (row + 1, length)
    rows = Rows(np.zeros(shape, np.int32), np.ones(shape, bool), np.full(shape, IGNORE, np.int32))
    for (row, start, stop), document, target in zip(places, documents, targets, strict=True):
        rows.ids[row, start:stop] = document
        rows.starts[row, start + 1 : stop] = False
        rows.targets[row, stop - len(target) : stop] = target
    return rows

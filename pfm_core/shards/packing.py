"""Rows of packed documents: what a model reads, in training and in evaluation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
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

    @property
    def is_line(self) -> bool:
        """Whether it is from `in_line`."""
        return "positions" in self.extras

    def positions(self) -> Array:
        """Each token's place in its document. A document that runs over from another row begins anew."""
        if self.is_line:
            return self.extras["positions"]
        column = np.arange(self.ids.shape[1])
        return np.asarray(column - np.maximum.accumulate(np.where(self.starts, column, 0), axis=1))

    def scored_owners(self) -> Array:
        """For rows from `pack` or `in_line`: the reading of each scored position."""
        return np.asarray(self.extras["owners"][self.targets != IGNORE])

    def in_order(self) -> Array:
        """What sorts the scored positions by their readings."""
        return np.argsort(self.scored_owners(), kind="stable")


@dataclass(frozen=True, slots=True)
class Reading:
    """A document for a model to read."""

    ids: Sequence[int]
    targets: Sequence[int] = ()  # of its last positions
    segments: Sequence[int] = ()
    source: Sequence[int] = ()  # for an encoder

    def __len__(self) -> int:
        return len(self.ids) + len(self.source)

    @property
    def scored(self) -> int:
        return sum(target != IGNORE for target in self.targets)


def pack(readings: Sequence[Reading]) -> Rows:
    """Whole documents in rows as long as the longest: the longest first, each in the first row that has room.

    The extra `owners` has each position's index in `readings`.
    """
    lengths = np.array([(len(each.ids), len(each.source)) for each in readings] or [(1, 0)])
    widths = lengths.max(0)
    used, places, count = np.zeros_like(lengths), np.zeros((len(lengths), 3), int), 1
    for index in np.argsort(-lengths.sum(1), kind="stable").tolist():
        row = int((used[: count + 1] + lengths[index] <= widths).all(1).argmax())
        places[index], count = (row, *used[row]), max(count, row + 1)
        used[row] += lengths[index]

    rows = _laid_out(readings, places[:, :2], (count, widths[0]))
    if not widths[1]:
        return rows
    return replace(
        rows, source=_laid_out([Reading(each.source) for each in readings], places[:, ::2], (count, widths[1]))
    )


def in_line(groups: Sequence[Sequence[Reading]]) -> Rows:
    """One row without padding, for a decoder. What a group's readings begin with alike, up to a target, stands once.

    After the first of them, the positions step back to where the next one branches off.
    """
    branches, positions = list[Reading](), list[Array]()
    for group in groups:
        shared = min(len(each.ids) - max(1, len(each.targets)) for each in group) if group[1:] else 0
        shared = int(np.append(np.ptp([each.ids[:shared] for each in group], axis=0), 1).nonzero()[0][0])
        for each, start in zip(group, [0, *[shared] * len(group)], strict=False):
            branches.append(Reading(each.ids[start:], each.targets))
            positions.append(np.arange(start, len(each.ids)))
    starts, line = np.cumsum([0, *map(len, branches)]), np.concatenate(positions or [np.arange(1)])
    rows = _laid_out(branches, np.stack([0 * starts, starts], 1), (1, len(line)))
    return replace(rows, extras={**rows.extras, "positions": line[None]})


def _laid_out(readings: Sequence[Reading], places: Array, shape: tuple[int, int]) -> Rows:
    names = ["owners", *["segments"] * any(len(each.segments) for each in readings)]
    extras = {name: np.zeros(shape, np.int32) for name in names}
    rows = Rows(np.zeros(shape, np.int32), np.ones(shape, bool), np.full(shape, IGNORE, np.int32), extras)
    for index, (reading, (row, start)) in enumerate(zip(readings, places.tolist(), strict=False)):
        stop = start + len(reading.ids)
        rows.ids[row, start:stop], rows.starts[row, start + 1 : stop] = reading.ids, False
        rows.targets[row, stop - len(reading.targets) : stop] = reading.targets
        extras["owners"][row, start:stop] = index
        if len(reading.segments):
            extras["segments"][row, start:stop] = reading.segments
    return rows

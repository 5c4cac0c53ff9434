"""Muon (Jordan et al., 2024) on matrices that ZeRO has cut into slices.

DeepSpeed's own Muon clips the orthogonalised update instead of the gradient, so we don't use it.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_STACK_ELEMENTS = 1 << 26  # the most that a rank orthogonalises at once, unless one matrix has more


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1, by Newton-Schulz iteration."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12)
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.mT if tall else x


class Stack:
    """Matrices of one shape. Each is put together on one rank, orthogonalised there, and sent back in slices."""

    def __init__(self, names: list[str], shape: torch.Size, lengths: Sequence[Mapping[str, int]], like: Tensor) -> None:
        """`lengths` has each rank's slices, or just one entry if every rank holds everything."""
        self.names, self.shape = names, shape
        self.ranks = len(lengths)
        rank = dist.get_rank() % self.ranks
        cuts = [len(names) * owner // self.ranks for owner in range(self.ranks + 1)]
        owned = [names[start:stop] for start, stop in itertools.pairwise(cuts)]
        self.lengths = [lengths[rank][name] for name in names]
        self._sent = [sum(lengths[rank][name] for name in theirs) for theirs in owned]
        self._received = [[held[name] for name in owned[rank]] for held in lengths]  # [rank, matrix]
        self.momentum = like.new_zeros(sum(self.lengths))

    def direction(self, gradient: Tensor, taken: Tensor, like: Tensor) -> Tensor:
        """Our slices of the update, end to end, given those of the gradient. A `taken` of 0 changes no state."""
        self.momentum.lerp_(gradient, (1 - _MOMENTUM) * taken)
        slices = gradient.lerp_(self.momentum, _MOMENTUM).to(like)  # Nesterov's look ahead
        if self.ranks == 1:
            return orthogonalise(slices.view(-1, *self.shape)).flatten().to(gradient)
        by_rank, by_matrix = self._received, [list(column) for column in zip(*self._received, strict=True)]
        received = slices.new_empty(sum(totals := [sum(row) for row in by_rank]))
        dist.all_to_all_single(received, slices, totals, self._sent)
        if by_matrix:
            matrices = _transposed(received, by_rank).view(-1, *self.shape)
            received = _transposed(orthogonalise(matrices).flatten(), by_matrix)
        dist.all_to_all_single(slices, received, self._sent, totals)
        return slices.to(gradient)


def _transposed(flat: Tensor, lengths: list[list[int]]) -> Tensor:
    """A table of runs with these lengths, stored row by row, now column by column."""
    runs, columns = flat.split(list(itertools.chain(*lengths))), len(lengths[0])
    return torch.cat([run for column in range(columns) for run in runs[column::columns]])


def stacks(shapes: Mapping[str, torch.Size], lengths: Sequence[Mapping[str, int]], like: Tensor) -> list[Stack]:
    by_shape = defaultdict(list)
    for name, shape in shapes.items():
        by_shape[shape].append(name)
    made = []
    for shape, names in by_shape.items():
        size = len(lengths) * max(1, _STACK_ELEMENTS // shape.numel())
        made += [Stack(names[start : start + size], shape, lengths, like) for start in range(0, len(names), size)]
    return made

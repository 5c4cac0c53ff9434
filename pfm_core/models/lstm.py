"""An LSTM with a projection, for packed texts."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Repeated(torch.autograd.Function):
    """Passes `x` on. Afterwards it gives a weight the gradient of all the products that were noted, as one product."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, noted: list[list[Tensor]]) -> Tensor:
        context.noted = noted
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, slopes = context.noted
        return slope, torch.cat(slopes[::-1]).T @ torch.cat(inputs), None


def _in_every_step(weight: Tensor, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """`x`, which all steps must depend on, and a product with `weight` that is cheaper to differentiate."""
    inputs, slopes, matrix = list[Tensor](), list[Tensor](), weight.detach().T.contiguous()

    def product(rows: Tensor) -> Tensor:
        result = rows @ matrix
        if result.requires_grad:
            inputs.append(rows.detach())
            result.register_hook(slopes.append)
        return result

    return _Repeated.apply(x, weight, [inputs, slopes]), product  # type: ignore[no-untyped-call]


class ProjectedLSTM(nn.Module):
    """Sak et al., 2014. On a CPU, the cost of `nn.LSTM` for packed texts grows with the square of their length."""

    def __init__(self, width: int, cells: int) -> None:
        super().__init__()
        self.input, self.hidden = (nn.Parameter(torch.zeros(4 * cells, width)) for _ in range(2))
        self.bias, self.projection = nn.Parameter(torch.zeros(4 * cells)), nn.Parameter(torch.zeros(width, cells))

    def forward(self, x: Tensor, sizes: list[int]) -> Tensor:
        """Takes and gives the data of a `PackedSequence`."""
        cells = self.projection.shape[1]
        remember = x.new_tensor([0, 1, 0, 0]).repeat_interleave(cells)  # the forget gate starts open
        x, recur = _in_every_step(self.hidden, x)
        x, project = _in_every_step(self.projection, x)
        state, cell, states = 0 * x[: sizes[0]], x.new_zeros(sizes[0], cells), []
        for given in F.linear(x, self.input, self.bias + remember).split(sizes):
            if len(given) < len(state):
                state, cell = state[: len(given)], cell[: len(given)]
            gates, candidate = (given + recur(state)).split([3 * cells, cells], 1)
            write, keep, show = gates.sigmoid().chunk(3, 1)
            cell = torch.addcmul(keep * cell, write, candidate.tanh())
            states.append(state := project(show * cell.tanh()))
        return torch.cat(states)

"""The output layer, and a cross-entropy that never holds all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pfm_core.models.architecture import rows_of_logits


def loss_and_gradients(states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> tuple[Tensor, ...]:
    """The summed cross-entropy of some rows, and its gradients for `states`, `weight` and any `bias`."""
    slopes = F.linear(states, weight, bias).softmax(-1)  # for the logits: the chances, less 1 at the target
    at_target = torch.arange(len(targets), device=targets.device), targets
    chances = slopes[at_target]
    slopes[at_target] = chances - 1
    loss = -chances.float().clamp(min=torch.finfo().tiny).log().sum()
    return loss, slopes @ weight, slopes.T @ states, *([] if bias is None else [slopes.sum(0)])


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, some rows at a time, so no logit is kept or computed twice."""

    @staticmethod
    def forward(context: Any, kernel: Any, targets: Tensor, states: Tensor, *parameters: Tensor) -> Tensor:
        weight, bias = [*(each.detach() for each in parameters), None][:2]
        rows = rows_of_logits(len(parameters[0]), states.is_cuda)
        losses, for_states, sums = [], [], list[Tensor]()
        for some, theirs in zip(states.detach().split(rows), targets.split(rows), strict=True):
            loss, for_some, *parts = kernel(some, weight, bias, theirs)
            losses.append(loss)
            for_states.append(for_some)
            sums = [total.float().add_(part) for total, part in zip(sums, parts, strict=True)] if sums else parts
        context.save_for_backward(torch.cat(for_states), *sums)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = context.saved_tensors
        return None, None, *((each * scale).to(gradients[0].dtype) for each in gradients)


class Head(nn.Linear):
    def __init__(self, width: int, outputs: int, bias: bool = False) -> None:
        super().__init__(width, outputs, bias)
        self.kernel = loss_and_gradients  # which a trainer may compile

    def forward(self, states: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits, or given the targets of `states` [rows, width], the sum of their cross-entropies.

        ZeRO 3 gathers the weight only for a call of the module, so the loss is computed in here.
        """
        if targets is None:
            return super().forward(states)
        loss: Tensor = _CrossEntropy.apply(self.kernel, targets, states, *self.parameters())  # type: ignore[no-untyped-call]
        return loss

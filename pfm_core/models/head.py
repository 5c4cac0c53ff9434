"""The output layer, and a cross-entropy that never holds all the logits."""

from typing import Any

import torch
from torch import Tensor, nn

from pfm_core.models.architecture import rows_of_logits


def loss_and_gradients(states: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The summed cross-entropy of some rows, and its gradients for `states` and `weight`."""
    slopes = (states @ weight.T).softmax(-1)  # the gradient for the logits is the chances, less 1 at the target
    at_target = torch.arange(len(targets), device=targets.device), targets
    chances = slopes[at_target]
    slopes[at_target] = chances - 1
    return -chances.float().clamp(min=torch.finfo().tiny).log().sum(), slopes @ weight, slopes.T @ states


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, some rows at a time, so no logit is kept or computed twice."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, targets: Tensor, kernel: Any) -> Tensor:
        rows = rows_of_logits(len(weight), states.is_cuda)
        losses, for_states, for_weight = [], [], torch.zeros_like(weight, dtype=torch.float32)
        for some, theirs in zip(states.detach().split(rows), targets.split(rows), strict=True):
            loss, for_some, part = kernel(some, weight.detach(), theirs)
            losses.append(loss)
            for_states.append(for_some)
            for_weight += part
        context.save_for_backward(torch.cat(for_states), for_weight)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor, Tensor, None, None]:
        for_states, for_weight = context.saved_tensors
        return (for_states.float() * scale).to(for_states.dtype), (for_weight * scale).to(for_states.dtype), None, None


class Head(nn.Linear):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__(width, outputs, bias=False)
        self.kernel = loss_and_gradients  # which a trainer may compile

    def forward(self, states: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits, or given the targets of `states` [rows, width], the sum of their cross-entropies.

        ZeRO 3 gathers the weight only for a call of the module, so the loss is computed in here.
        """
        if targets is None:
            return super().forward(states)
        loss: Tensor = _CrossEntropy.apply(states, self.weight, targets, self.kernel)  # type: ignore[no-untyped-call]
        return loss

"""The output layer, and scores of targets that never hold all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pfm_core.models.architecture import rows_of_logits


def loss_and_gradients(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, trained: bool
) -> tuple[Tensor, ...]:
    """The summed cross-entropy of some rows, and its gradients for `states`, and if `trained` for the parameters."""
    slopes = F.linear(states, weight, bias).softmax(-1)  # for the logits: the chances, less 1 at the target
    at_target = torch.arange(len(targets), device=targets.device), targets
    chances = slopes[at_target]
    slopes[at_target] = chances - 1
    loss = -chances.float().clamp(min=torch.finfo().tiny).log().sum()
    own = [slopes.T @ states, *([] if bias is None else [slopes.sum(0)])] if trained else []
    return loss, slopes @ weight, *own


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, some rows at a time, so no logit is kept or computed twice."""

    @staticmethod
    def forward(context: Any, kernel: Any, targets: Tensor, states: Tensor, *parameters: Tensor) -> Tensor:
        weight, bias = [*(each.detach() for each in parameters), None][:2]
        rows = rows_of_logits(len(parameters[0]), states.is_cuda)
        losses, for_states, sums = [], [], list[Tensor]()
        for some, theirs in zip(states.detach().split(rows), targets.split(rows), strict=True):
            loss, for_some, *parts = kernel(some, weight, bias, theirs, any(each.requires_grad for each in parameters))
            losses.append(loss)
            for_states.append(for_some)
            sums = [total.float().add_(part) for total, part in zip(sums, parts, strict=True)] if sums else parts
        context.save_for_backward(torch.cat(for_states), *sums)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        found = [(each * scale).to(context.saved_tensors[0].dtype) for each in context.saved_tensors]
        return None, None, *found, *[None] * (len(context.needs_input_grad) - 2 - len(found))


def _relative_logits(states: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Less that of the target, before they are rounded. GPT-2's lie near -100, where bf16 has steps of a half."""
    return torch.addmm(-(states * weight[targets]).sum(-1, keepdim=True), states, weight.T)


class _LogChances(torch.autograd.Function):
    """What each one weighs is known only in the backward pass, which computes the logits again."""

    @staticmethod
    def forward(context: Any, targets: Tensor, states: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(targets, states, weight)
        context.rows = rows_of_logits(len(weight), states.is_cuda)
        parts = zip(states.split(context.rows), targets.split(context.rows), strict=True)
        logs = (
            _relative_logits(some, weight, theirs).log_softmax(-1).gather(1, theirs[:, None]) for some, theirs in parts
        )
        return torch.cat(list(logs))[:, 0].float()

    @staticmethod
    def backward(context: Any, scales: Tensor) -> tuple[Tensor | None, ...]:
        (targets, states, weight), for_states, total = context.saved_tensors, [], None
        columns = (states, targets, -scales[:, None].to(states.dtype))
        for some, theirs, scale in zip(*(each.split(context.rows) for each in columns), strict=True):
            slopes = _relative_logits(some, weight, theirs).softmax(-1)
            slopes[torch.arange(len(theirs), device=theirs.device), theirs] -= 1
            for_states.append((slopes @ weight) * scale)
            if context.needs_input_grad[2]:
                part = slopes.T @ (some * scale)
                total = part if total is None else total.float().add_(part)
        return None, torch.cat(for_states), total


class Head(nn.Linear):
    def __init__(self, width: int, outputs: int, bias: bool = False) -> None:
        super().__init__(width, outputs, bias)
        self.kernel = loss_and_gradients  # which a trainer may compile

    def forward(self, states: Tensor, targets: Tensor | None = None, each: bool = False) -> Tensor:
        """Logits. Given the targets of `states` [rows, width], their summed cross-entropy, or `each`'s log-chance.

        ZeRO 3 gathers the weight only for a call of the module, so the loss is computed in here.
        """
        if targets is None:
            return super().forward(states)
        function, kernel = (_LogChances, ()) if each else (_CrossEntropy, (self.kernel,))
        scores: Tensor = function.apply(*kernel, targets, states, *self.parameters())  # type: ignore[no-untyped-call]
        return scores

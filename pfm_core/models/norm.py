"""RMSNorm (Zhang and Sennrich, 2019), which torch computes on a CPU in some twenty passes over the input."""

from typing import Any

import torch
from torch import Tensor, nn


class _FewPasses(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float().square_()
        scale = squares.div_(x.shape[-1]).add_(eps).rsqrt_().to(x.dtype)
        context.save_for_backward(x, weight, scale)
        return torch.mul(x, scale).mul_(weight)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, Tensor, None]:
        """LayerNorm's fused kernel, told that the mean was 0. It centres the gradient, which we undo."""
        x, weight, scale = context.saved_tensors
        for_x, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            slope,
            x,
            weight.shape,
            torch.zeros_like(scale).float(),
            scale.float(),
            weight.float(),
            None,
            [True, True, False],
        )
        return for_x.add_((slope @ weight)[..., None] * scale / len(weight)), for_weight.to(weight.dtype), None


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not x.is_cpu:
            return super().forward(x)
        normed: Tensor = _FewPasses.apply(x, self.weight, self.eps)  # type: ignore[no-untyped-call]
        return normed

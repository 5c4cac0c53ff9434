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
        mean, only_for_x = torch.zeros_like(scale).float(), [True, False, False]
        for_x, _, _ = torch.ops.aten.native_layer_norm_backward(
            slope, x, weight.shape, mean, scale.float(), weight.float(), None, only_for_x
        )
        for_weight = scale.reshape(1, -1) @ (slope * x).reshape(-1, len(weight))  # that kernel would sum it in bf16
        return for_x.add_((slope @ weight)[..., None] * scale / len(weight)), for_weight[0], None


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not x.is_cpu:
            return super().forward(x)
        normed: Tensor = _FewPasses.apply(x, self.weight, self.eps)  # type: ignore[no-untyped-call]
        return normed

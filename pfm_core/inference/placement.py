"""Make a model ready to be run, and no longer trained, on this machine."""

import platform
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from pfm_core.devices import keep_freed_memory
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.folder import load_model
from pfm_core.models.head import Head
from pfm_core.models.model import Model


def on_device(name: str) -> Model:
    return for_inference(load_model(name))


def frozen(blueprint: Blueprint, dtype: torch.dtype) -> Model:
    """A copy that computes in the type in which its original trains."""
    new = Blueprint.new(blueprint.model.architecture, blueprint.model.tokenizer, 0)
    model = replace(new, weights=lambda name: blueprint.weights(name).to(dtype)).build()
    if dtype != torch.float32:  # the chances stay, and the logits lie near 0, where they are rounded least
        model.head.weight = nn.Parameter(model.head.weight - model.head.weight.mean(0))
    return for_inference(model)


def for_inference(model: Model) -> Model:
    """On a GPU if there is one. Its products stay in fp32, so that scores are the published ones."""
    model.requires_grad_(False)
    if torch.cuda.is_available():
        return model.to("cuda")
    keep_freed_memory()
    if torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64"):
        for layer in model.modules():
            if isinstance(layer, nn.Linear) and type(layer) in (nn.Linear, Head):  # others compute more
                _repack(layer)
    return model


def _repack(layer: nn.Linear) -> None:
    """In the order in which oneDNN reads the weight. On AMD's CPUs its products are over twice as fast as MKL's.

    These operators are what `torch.compile` uses for frozen models; tests/core/test_generation.py pins them.
    """
    weight, bias = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), None), layer.bias

    def forward(x: Tensor, targets: Tensor | None = None, each: bool = False) -> Tensor:
        if targets is not None:
            return Head.forward(cast(Head, layer), x, targets, each)
        return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], ""))

    layer.forward = forward  # type: ignore[assignment, method-assign]
    if not isinstance(layer, Head):
        del layer.weight

"""A model whose weights are made or read one at a time, so that under ZeRO 3 no rank needs them all."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import xxhash
from torch import Tensor

from pfm_core.models.architecture import Architecture
from pfm_core.models.transformer import Transformer
from pfm_tokenizers import Tokenizer

Weights = Callable[[str], Tensor]  # a parameter's fp32 values, by its name


@dataclass(frozen=True)
class Blueprint:
    model: Transformer  # on the meta device
    weights: Weights

    @staticmethod
    def new(architecture: Architecture, tokenizer: Tokenizer, seed: int) -> "Blueprint":
        shapes = parameter_shapes(architecture)

        def weights(name: str) -> Tensor:
            if len(shapes[name]) == 1:
                return torch.full(shapes[name], float(name.endswith(".weight")))
            generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(f"{seed} {name}".encode()))
            return torch.empty(shapes[name]).normal_(std=_initial_std(architecture, name), generator=generator)

        with torch.device("meta"):
            return Blueprint(Transformer(architecture, tokenizer), weights)

    def build(self) -> Transformer:
        """The whole model on the CPU."""
        weights = {name: self.weights(name) for name, _ in self.model.named_parameters()}
        self.model.load_state_dict(weights, strict=False, assign=True)
        self.model.tie()
        return self.model.eval()


def parameter_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    """A tied head is listed only as the embedding."""
    with torch.device("meta"):
        model = Transformer(architecture, None)  # type: ignore[arg-type]
    return {name: parameter.shape for name, parameter in model.named_parameters()}


def _initial_std(architecture: Architecture, name: str) -> float:
    """Blocks start as the identity, since what writes to the residual stream is zero."""
    if name.endswith("embedding.weight"):
        return architecture.embedding_scale
    if name.endswith(".out.weight"):
        return 0
    return 0.4 / math.sqrt(architecture.width)

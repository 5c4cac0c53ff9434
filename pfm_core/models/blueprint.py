"""A model whose weights are made or read one at a time, so that under ZeRO 3 no rank needs them all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pfm_core.models.architecture import Architecture
from pfm_core.models.elmo import Elmo
from pfm_core.models.encoder_decoder import EncoderDecoder
from pfm_core.models.initial import initial_weight
from pfm_core.models.model import Model
from pfm_core.models.relative import TransformerXL, XLNet
from pfm_core.models.shallow import FeedForward, WordVectors
from pfm_core.models.transformer import Transformer
from pfm_tokenizers import Tokenizer

NETWORKS: dict[str, type[Model]] = {
    "transformer": Transformer,
    "encoder-decoder": EncoderDecoder,
    "two-stream": XLNet,
    "segment-memory": TransformerXL,
    "lstm": Elmo,
    "feed-forward": FeedForward,
    "vectors": WordVectors,
}

Weights = Callable[[str], Tensor]  # a parameter's fp32 values, by its name


@dataclass(frozen=True)
class Blueprint:
    model: Model  # on the meta device
    weights: Weights

    @staticmethod
    def new(architecture: Architecture, tokenizer: Tokenizer, seed: int) -> "Blueprint":
        with torch.device("meta"):
            model = NETWORKS[architecture.network](architecture, tokenizer)
        return Blueprint(model, initial_weights(model, architecture, seed))

    def build(self) -> Model:
        """The whole model on the CPU."""
        weights = {name: self.weights(name) for name, _ in self.model.named_parameters()}
        self.model.load_state_dict(weights, strict=False, assign=True)
        self.model.tie()
        return self.model.eval()


def shapes_of(module: nn.Module) -> dict[str, torch.Size]:
    """A weight that is tied is listed once, under its first name."""
    return {name: parameter.shape for name, parameter in module.named_parameters()}


def parameter_shapes(architecture: Architecture) -> dict[str, torch.Size]:
    return shapes_of(Blueprint.new(architecture, None, 0).model)  # type: ignore[arg-type]


def initial_weights(module: nn.Module, architecture: Architecture, seed: int) -> Weights:
    shapes = shapes_of(module)
    return lambda name: initial_weight(name, shapes[name], architecture, seed)

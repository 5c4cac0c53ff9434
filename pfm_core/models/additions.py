"""Layers that stand in for a model's own while it is finetuned, and are folded into its weights afterwards."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pfm_core.models.blueprint import Blueprint, Weights, shapes_of
from pfm_core.models.head import Head
from pfm_core.models.model import Model


class LowRank(nn.Linear):
    """LoRA (Hu et al., 2021): the product `up @ down` is added to the weight."""

    def __init__(self, layer: nn.Linear, down: Tensor) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.down, self.up = nn.Parameter(down), nn.Parameter(torch.zeros(layer.out_features, len(down)))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(x, self.down), self.up)


class SoftPrompt(nn.Embedding):
    """Prompt tuning (Lester et al., 2021): the ids from `first` on have vectors of their own."""

    def __init__(self, layer: nn.Embedding, first: int, vectors: Tensor) -> None:
        super().__init__(layer.num_embeddings, layer.embedding_dim, device="meta")
        self.weight, self.first = layer.weight, first
        self.prompt = nn.Embedding.from_pretrained(vectors, freeze=False)

    def forward(self, ids: Tensor) -> Tensor:
        usual, soft = super().forward(ids.clamp(max=self.first - 1)), self.prompt((ids - self.first).clamp(min=0))
        return torch.where((ids < self.first)[..., None], usual, soft)


class Scaled(Head):
    """Gives numbers of any size from weights of the usual size."""

    def __init__(self, layer: Head, centre: float, spread: float) -> None:
        with torch.device("meta"):
            super().__init__(layer.in_features, layer.out_features)
        self.weight, self.bias, self.centre, self.spread = layer.weight, layer.bias, centre, spread

    def forward(self, states: Tensor, targets: Tensor | None = None, each: bool = False) -> Tensor:
        return super().forward(states).float() * self.spread + self.centre


def folded(model: Model, weights: Weights) -> Blueprint:
    """A model without such layers that computes the same. A soft prompt becomes tokens of the vocabulary."""
    own, layers = model.architecture, dict(model.named_modules())
    plain = Blueprint.new(
        replace(own, vocab_size=max(own.vocab_size, model.tokenizer.vocab_size)), model.tokenizer, 0
    ).model
    prompts, shapes = {path: each for path, each in layers.items() if isinstance(each, SoftPrompt)}, shapes_of(plain)

    def weight(name: str) -> Tensor:
        (path, _, kind), values = name.rpartition("."), weights(name)
        if isinstance(layers[path], LowRank) and kind == "weight":
            return values + weights(f"{path}.up") @ weights(f"{path}.down")
        if isinstance(head := layers[path], Scaled):
            return values * head.spread + head.centre * (kind == "bias")
        if prompts:
            values = torch.cat([values, values.new_zeros(shapes[name][0] - len(values), *values.shape[1:])])
        for path, layer in prompts.items() if name == "embedding.weight" else ():
            values[layer.first : model.tokenizer.vocab_size] = weights(f"{path}.prompt.weight")
        return values

    return Blueprint(plain, weight)

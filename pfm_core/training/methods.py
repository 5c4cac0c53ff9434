"""Ready a model on the meta device for finetuning: which of its weights are trained, and what is added to it."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from pfm_core.models.additions import LowRank, Scaled, SoftPrompt
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.encoder_decoder import EncoderDecoder
from pfm_core.models.head import Head
from pfm_core.models.initial import initial_weight
from pfm_core.models.naming import stored_tensors
from pfm_core.training.settings import Finetune

_OF_THE_HEAD = ("head", "pooler", "transform", "mix")
_COMMON_TOKENS = 5000  # with the first ids, from which a soft prompt starts


def apply_method(blueprint: Blueprint, settings: Finetune, seed: int) -> None:
    """A task's head is trained under every method."""
    model = blueprint.model
    for name, parameter in model.named_parameters():
        is_head = bool(model.architecture.labels) and name.startswith(_OF_THE_HEAD)
        parameter.requires_grad_(settings.method == "full" or is_head)
    if settings.method == "lora":
        _add_low_rank(blueprint, settings.rank, seed)
    if settings.method == "prompt":
        count, generator = settings.prompt_tokens, torch.Generator().manual_seed(seed)
        first = model.tokenizer.vocab_size - count
        ids = torch.randint(min(first, _COMMON_TOKENS), [count], generator=generator)
        reader = model.encoder if isinstance(model, EncoderDecoder) else model
        reader.embedding = SoftPrompt(reader.embedding, first, blueprint.weights("embedding.weight")[ids])


def _add_low_rank(blueprint: Blueprint, rank: int, seed: int) -> None:
    """To each of the blocks' matrices that is a layer in `transformers` too."""
    model = blueprint.model
    names = [
        part for each in stored_tensors(model.architecture) if each.name.endswith(".weight") for part in each.parts
    ]
    for path in (name.removesuffix(".weight") for name in names if "blocks." in name):
        if isinstance(layer := model.get_submodule(path), nn.Linear):
            down = initial_weight(f"{path}.down", torch.Size([rank, layer.in_features]), model.architecture, seed)
            model.set_submodule(path, LowRank(layer, down / down.std() / layer.in_features**0.5))


def standardised(blueprint: Blueprint, labels: Sequence[float], is_new: bool) -> Blueprint:
    """With a head for numbers like those. A head without a bias, as decoders have, cannot be centred."""
    centre = 0 if blueprint.model.head.bias is None else statistics.fmean(labels)
    spread = statistics.fmean((label - centre) ** 2 for label in labels) ** 0.5 or 1
    blueprint.model.head = Scaled(blueprint.model.head, centre, spread)

    def weights(name: str) -> Tensor:
        values = blueprint.weights(name)
        return values if is_new or not name.startswith("head.") else (values - centre * (name == "head.bias")) / spread

    return replace(blueprint, weights=weights)


def language_head(blueprint: Blueprint, start: Blueprint, trained: bool) -> tuple[Blueprint, Head]:
    """The head of the language model in `start`, whose weights `blueprint` then gives under `lm_head`."""
    head = start.model.head.requires_grad_(trained)
    if start.model.architecture.tied:
        head.weight = blueprint.model.embedding.weight

    def weights(name: str) -> Tensor:
        return start.weights(name.removeprefix("lm_")) if name.startswith("lm_head.") else blueprint.weights(name)

    return replace(blueprint, weights=weights), head

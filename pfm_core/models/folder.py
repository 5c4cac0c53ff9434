"""Read and write a model as a Hugging Face folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import safetensors
import torch
from torch import Tensor

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.models.blueprint import Blueprint, Weights, parameter_shapes
from pfm_core.models.families import FAMILIES
from pfm_core.models.transformer import Transformer
from pfm_core.tensors import write_tensors
from pfm_tokenizers import Tokenizer


@dataclass(frozen=True)
class Stored:
    """A tensor of the folder: one or more of our parameters, stacked."""

    name: str
    parts: list[str]
    transposed: bool
    shape: list[int]

    def join(self, weights: Weights) -> Tensor:
        stacked = torch.cat([weights(part) for part in self.parts])
        return stacked.t() if self.transposed else stacked

    def part(self, name: str, stored: Tensor) -> Tensor:
        chunk = (stored.t() if self.transposed else stored).chunk(len(self.parts))[self.parts.index(name)]
        return chunk.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def stored_tensors(architecture: Architecture) -> Iterator[Stored]:
    family, shapes = FAMILIES[architecture.family], parameter_shapes(architecture)
    modules = {f"{family.trunk}.{theirs}": ours for theirs, ours in family.modules.items()}
    for theirs, ours in {**modules, "score" if architecture.labels else "lm_head": "head"}.items():
        for layer in map(str, range(architecture.layers if "#" in theirs else 1)):
            for kind in ("weight", "bias"):
                parts = [f"{part}.{kind}" for part in ours.replace("#", layer).split()]
                if parts[0] in shapes:
                    transposed = family.transposed and "#" in theirs and kind == "weight"
                    shape = [len(parts) * shapes[parts[0]][0], *shapes[parts[0]][1:]]
                    name = f"{theirs.replace('#', layer)}.{kind}"
                    yield Stored(name, parts, transposed, shape[::-1] if transposed else shape)


def save_model(model: Transformer, folder: str, weights: Weights | None = None) -> dict[str, str]:
    """Write `model`, asking `weights` for one after the other if they are kept apart. Returns each file's digest."""
    architecture, tokenizer = model.architecture, model.tokenizer
    stored = list(stored_tensors(architecture))
    shapes = {each.name: each.shape for each in stored}
    tensors = (each.join(weights or model.get_parameter) for each in stored)
    digests = {"model.safetensors": write_tensors(f"{folder}/model.safetensors", shapes, tensors, {"format": "pt"})}

    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": tokenizer.pad_id}
    config = FAMILIES[architecture.family].write_config(architecture) | ids
    config |= {"dtype": "float32", "pfm_format": origin.FORMAT}
    files = {
        **Tokenizer(tokenizer.definition, tokenizer.config | {"model_max_length": architecture.context}).files(),
        "config.json": json.dumps(config, indent=2).encode(),  # last, as it makes the folder a model
    }
    return digests | storage.write_folder(folder, files)


@contextmanager
def open_model(name: str) -> Iterator[Blueprint]:
    """The model, whose weights can be read until the block ends."""
    architecture = origin.read_architecture(name)
    with torch.device("meta"):
        model = Transformer(architecture, origin.read_tokenizer(name))
    with origin.folder_of(name, origin.MODEL) as folder:
        files: dict[str, Any] = {}  # by the tensors in them
        for path in sorted(folder.glob("model*.safetensors")):
            try:
                file = safetensors.safe_open(path, "pt")
            except safetensors.SafetensorError as error:
                raise Mistake(f"{name}: {path.name} is damaged ({error}).") from None
            files |= dict.fromkeys(file.keys(), file)
        if not files:
            raise Mistake(f"{name} has no model.safetensors, and pfm opens no pickled weights.")

        places: dict[str, tuple[Stored, str]] = {}
        for stored in stored_tensors(architecture):
            # Folders saved from the bare trunk, as GPT-2's was, leave out its prefix.
            key = stored.name if stored.name in files else stored.name.partition(".")[2]
            if key not in files:
                raise Mistake(f"{name} lacks the weight {stored.name}.")
            if (shape := files[key].get_slice(key).get_shape()) != stored.shape:
                raise Mistake(f"{name}: {key} has the shape {shape}, but config.json asks for {stored.shape}.")
            places |= dict.fromkeys(stored.parts, (stored, key))

        def weights(part: str) -> Tensor:
            stored, key = places[part]
            return stored.part(part, files[key].get_tensor(key))

        yield Blueprint(model, weights)


def load_model(name: str) -> Transformer:
    """The model on the CPU, in fp32."""
    with open_model(name) as blueprint:
        return blueprint.build()

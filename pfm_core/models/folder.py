"""Read and write a model as a Hugging Face folder."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from pfm_core.counting.ngrams import NGrams
from pfm_core.errors import Mistake
from pfm_core.models import origin
from pfm_core.models.architecture import Architecture
from pfm_core.models.blueprint import Blueprint, Weights
from pfm_core.models.families import FAMILIES
from pfm_core.models.model import Model
from pfm_core.models.naming import Stored, plain_name, stored_tensors
from pfm_core.models.shallow import Counted
from pfm_core.tensors import write_tensors

Adaptation = Callable[[Architecture], Architecture]


def save_model(model: Model, folder: str, weights: Weights | None = None) -> dict[str, str]:
    """Write `model`, asking `weights` for one after the other if they are kept apart. Returns each file's digest."""
    if isinstance(model, Counted):
        digests = model.grams.save(folder, model.tokenizer.tokens)
    else:
        stored = list(stored_tensors(model.architecture))
        shapes, url = {each.name: each.shape for each in stored}, f"{folder}/model.safetensors"
        tensors = (each.join(weights or model.get_parameter) for each in stored)
        digests = {"model.safetensors": write_tensors(url, shapes, tensors, {"format": "pt"})}
    return digests | origin.describe(folder, model.architecture, model.tokenizer)


@contextmanager
def open_model(name: str, adapt: Adaptation = lambda own: own, seed: int = 0) -> Iterator[Blueprint]:
    """The model, whose weights can be read until the block ends. What it lacks once it is adapted starts anew."""
    own = origin.read_architecture(name)
    family = FAMILIES[own.family]
    with origin.folder_of(name, origin.MODEL) as folder:
        found = {plain_name(family, key): (file, key) for file in _files(name, folder) for key in file.keys()}  # noqa: SIM118

        def has(stored: Stored) -> bool:
            return plain_name(family, stored.name) in found

        for stored in stored_tensors(own):
            if not has(stored) and stored.name not in family.optional:
                raise Mistake(f"{name} lacks the weight {stored.name}.")
        if not own.labels and "nsp" in family.objectives:  # config.json need not say whether it has a pooler
            paired = replace(own, sentence_head=True)
            own = paired if any(has(each) for each in stored_tensors(paired) if "pooler" in each.parts[0]) else own

        new = Blueprint.new(adapt(own), origin.read_tokenizer(name), seed)
        wanted, places = new.model.architecture, dict[str, tuple[Stored, Any, str]]()
        relabelled = wanted.labels != own.labels or (own.labels and wanted.output != own.output)
        for stored in filter(has, stored_tensors(wanted)):
            file, key = found[plain_name(family, stored.name)]
            if not (relabelled and stored.parts[0].startswith("head.")):
                if (shape := file.get_slice(key).get_shape()) != stored.shape:
                    raise Mistake(f"{name}: {key} has the shape {shape}, but config.json asks for {stored.shape}.")
                places |= dict.fromkeys(stored.parts, (stored, file, key))

        def weights(part: str) -> Tensor:
            if part not in places:
                return new.weights(part)
            stored, file, key = places[part]
            return stored.part(part, file.get_tensor(key))

        yield Blueprint(new.model, weights)


def _files(name: str, folder: Path) -> Iterator[Any]:
    if not (paths := sorted(folder.glob("model*.safetensors"))):
        raise Mistake(f"{name} has no model.safetensors, and pfm opens no pickled weights.")
    for path in paths:
        try:
            yield safetensors.safe_open(path, "pt")
        except safetensors.SafetensorError as error:
            raise Mistake(f"{name}: {path.name} is damaged ({error}).") from None


def load_model(name: str) -> Model:
    """The model on the CPU, in fp32."""
    if (architecture := origin.read_architecture(name)).network == "ngram":
        return Counted(architecture, origin.read_tokenizer(name), NGrams.load(name))
    with open_model(name) as blueprint:
        return blueprint.build()

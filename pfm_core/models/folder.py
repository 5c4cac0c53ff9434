"""Read and write a model as a Hugging Face folder."""

import json
from collections.abc import Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.models import origin
from pfm_core.models.families import FAMILIES
from pfm_core.models.transformer import Transformer
from pfm_tokenizers import Tokenizer


def _weight_names(model: Transformer) -> Iterator[tuple[str, list[str], bool]]:
    """Each stored tensor's name, the parameters that it stacks, and whether it is transposed."""
    architecture, family = model.architecture, FAMILIES[model.architecture.family]
    parameters = dict(model.named_parameters())  # lists a tied head only as the embedding
    modules = {f"{family.trunk}.{theirs}": ours for theirs, ours in family.modules.items()}
    for theirs, ours in {**modules, "score" if architecture.labels else "lm_head": "head"}.items():
        for layer in map(str, range(architecture.layers if "#" in theirs else 1)):
            for kind in ("weight", "bias"):
                parts = [f"{part}.{kind}" for part in ours.replace("#", layer).split()]
                if parts[0] in parameters:
                    transposed = family.transposed and "#" in theirs and kind == "weight"
                    yield f"{theirs.replace('#', layer)}.{kind}", parts, transposed


def save_model(model: Transformer, weights: Mapping[str, Tensor], folder: str) -> dict[str, str]:
    """Write `model` with `weights`, which ZeRO may keep apart from it. Returns each file's digest."""
    tensors = {}
    for name, parts, transposed in _weight_names(model):
        stacked = torch.cat([weights[part].detach().cpu().float() for part in parts])
        tensors[name] = stacked.t().contiguous() if transposed else stacked

    architecture, tokenizer = model.architecture, model.tokenizer
    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, "pad_token_id": tokenizer.pad_id}
    config = FAMILIES[architecture.family].write_config(architecture) | ids
    config |= {"dtype": "float32", "pfm_format": origin.FORMAT}
    files = {
        "model.safetensors": safetensors.torch.save(tensors, {"format": "pt"}),
        **Tokenizer(tokenizer.definition, tokenizer.config | {"model_max_length": architecture.context}).files(),
        "config.json": json.dumps(config, indent=2).encode(),  # last, as it makes the folder a model
    }
    return storage.write_folder(folder, files)


def load_model(name: str) -> Transformer:
    """The model on the CPU, in fp32."""
    architecture = origin.read_architecture(name)
    with torch.device("meta"):
        model = Transformer(architecture, origin.read_tokenizer(name))
    stored: dict[str, Tensor] = {}
    with origin.folder_of(name, origin.MODEL) as folder:
        for file in sorted(folder.glob("model*.safetensors")):
            try:
                stored |= safetensors.torch.load_file(file)
            except safetensors.SafetensorError as error:
                raise Mistake(f"{name}: {file.name} is damaged ({error}).") from None
        if not stored:
            raise Mistake(f"{name} has no model.safetensors, and pfm opens no pickled weights.")

        weights = {}
        for theirs, parts, transposed in _weight_names(model):
            # Folders saved from the bare trunk, as GPT-2's was, leave out its prefix.
            tensor = stored.pop(theirs if theirs in stored else theirs.partition(".")[2], None)
            if tensor is None:
                raise Mistake(f"{name} lacks the weight {theirs}.")
            chunks = (tensor.t() if transposed else tensor).chunk(len(parts))
            for part, chunk in zip(parts, chunks, strict=True):
                weights[part] = chunk.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie()
    return model.eval()

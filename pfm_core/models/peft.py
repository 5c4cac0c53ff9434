"""Write LoRA's weights as an adapter for the PEFT library."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from pfm_core import storage
from pfm_core.models.model import Model
from pfm_core.models.naming import stored_tensors
from pfm_core.models.origin import tokenizer_files
from pfm_core.tensors import write_tensors


def write_adapter(folder: str, model: Model, trained: Mapping[str, Tensor], base: str | None) -> None:
    """`trained` has the adapters' parameters, and the head's as they are exported. `base` is on the hub.

    Where `transformers` joins several of our matrices, their adapters become one of as many times the rank.
    """
    tensors, ranks, whole = dict[str, Tensor](), dict[str, int](), set[str]()
    for stored in stored_tensors(model.architecture):
        module, paths = stored.name.rpartition(".")[0], [part.removesuffix(".weight") for part in stored.parts]
        if f"{paths[0]}.down" in trained:
            downs, ups = ([trained[f"{path}.{half}"] for path in paths] for half in ("down", "up"))
            tensors[f"{module}.lora_A.weight"] = torch.cat(downs)
            tensors[f"{module}.lora_B.weight"] = torch.block_diag(*ups) * stored.form.factor
            ranks[module] = sum(map(len, downs))
        elif stored.parts[0] in trained:
            tensors[stored.name] = stored.join(trained.__getitem__)
            whole.add(module.partition(".")[0] if module.startswith("classifi") else module)

    rank, (name, _, revision) = min(ranks.values()), (base or "").partition("@")
    others = {module: each for module, each in ranks.items() if each != rank}
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": name or None,
        "revision": revision or None,
        "target_modules": list(ranks),
        "modules_to_save": sorted(whole) or None,
        "fan_in_fan_out": model.architecture.family in ("gpt1", "gpt2"),
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": others,
    }
    shapes = {f"base_model.model.{key}": tensor.shape for key, tensor in tensors.items()}
    write_tensors(f"{folder}/adapter_model.safetensors", shapes, tensors.values(), {"format": "pt"})
    files = tokenizer_files(model.architecture, model.tokenizer)
    storage.write_folder(folder, files | {"adapter_config.json": json.dumps(config, indent=2).encode()})

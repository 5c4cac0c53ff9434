"""A model in another format than its Hugging Face folder."""

import functools
import os
from collections.abc import Callable

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.models.origin import ADAPTER
from pfm_flows.workspace import Artifact


def exporter(destination: str, format: str | None, quantize: str | None) -> Callable[[Artifact, str], None] | None:
    """None for a stage's own format."""
    format = (format or "gguf" * destination.lower().endswith(".gguf")).lower()
    if format not in ("", "peft", "gguf"):
        raise Mistake(f"There is no format '{format}'. Choose gguf or peft, or leave it out.")
    if format == "gguf":
        return functools.partial(_gguf, quantize=(quantize or "f16").lower())
    if quantize:
        raise Mistake("Only the format gguf can be quantised.")
    return _adapter if format else None


def _gguf(artifact: Artifact, destination: str, quantize: str) -> None:
    from pfm_core.models.llama_cpp import write_gguf

    if "config.json" not in artifact.files:
        raise Mistake("Only a model can be written as GGUF: choose pretrain or a finetune.")
    if destination.endswith("/") or os.path.isdir(destination):
        raise Mistake(f"{destination} is a folder. Name a file, such as {destination.rstrip('/')}/model.gguf.")
    write_gguf(artifact.path, destination if "://" in destination else os.path.abspath(destination), quantize)


def _adapter(artifact: Artifact, destination: str) -> None:
    if not (files := storage.names(folder := f"{artifact.path}/{ADAPTER}")):
        raise Mistake("Only a finetune with `method: lora`, of a model that `transformers` has, has a PEFT adapter.")
    there = storage.names(destination)
    differs = (storage.read(f"{destination}/{name}") != storage.read(f"{folder}/{name}") for name in there)
    if there and (set(there) != set(files) or any(differs)):
        raise Mistake(f"{destination} already holds other files. Choose an empty folder.")
    for name in files:
        storage.copy(f"{folder}/{name}", f"{destination}/{name}")

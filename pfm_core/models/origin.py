"""Where a model or tokenizer comes from: a folder, a URL, or `name` or `name@revision` on the hub."""

import fnmatch
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pfm_core import files, storage
from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.models.families import FAMILIES

if TYPE_CHECKING:
    from pfm_tokenizers import Tokenizer

FORMAT = 1  # of the folders that we write, under `pfm_format` in config.json
TOKENIZER = ["config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.jinja", "vocab.txt"]
TASK = "task.json"  # how the examples were laid out that a model was finetuned on
ADAPTER = "adapter"  # the folder in a model's that holds its LoRA weights apart
MODEL = [*TOKENIZER, TASK, "generation_config.json", "model*.safetensors"]


def on_hub(model: str) -> bool:
    return storage.is_local(model) and not os.path.exists(model) and not model.startswith(("/", "."))


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


@contextmanager
def folder_of(model: str, patterns: list[str]) -> Iterator[Path]:
    """A local folder with those files of the model that match `patterns`."""
    if on_hub(model):
        yield _download(model, patterns)
        return
    if not storage.names(model) or os.path.isfile(model):
        raise Mistake(f"There is no model folder {model}.")
    with storage.on_disk(model, lambda name: matches(name, patterns)) as folder:
        yield folder


def _download(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    name, _, revision = model.partition("@")
    try:
        return Path(snapshot_download(name, revision=revision or None, allow_patterns=patterns))
    except (OSError, errors.HFValidationError, errors.HfHubHTTPError) as error:
        cause = str(error).strip().splitlines()[0]
        raise Mistake(f"'{model}' is not a folder, and the hub did not give a model of that name: {cause}") from None


def pin(model: str, patterns: list[str]) -> tuple[str, str]:
    """A name under which the model's files won't move on, and a digest of them."""
    if on_hub(model):
        from huggingface_hub import try_to_load_from_cache

        name, _, revision = model.partition("@")
        cached = name.count("/") < 2 and try_to_load_from_cache(name, "config.json", revision=revision or None)
        commit = (Path(cached).parent if isinstance(cached, str) else _download(model, TOKENIZER)).name
        return f"{name}@{commit}", commit
    found = [file for file in files.find_files(model) if matches(file.name, patterns)]
    if not found:
        raise Mistake(f"{model} holds no model or tokenizer files.")
    return model, storage.digest([[file.name for file in found], files.content_hashes(found)])


def read_architecture(model: str) -> Architecture:
    with folder_of(model, ["config.json"]) as folder:
        if not (folder / "config.json").exists():
            raise Mistake(f"{model} is not a model: it has no config.json.")
        config = json.loads((folder / "config.json").read_bytes())
    if config.get("pfm_format", FORMAT) > FORMAT:
        raise Mistake(f"{model} was written by a newer pfm. Upgrade pfm to open it.")
    kind = config.get("model_type")
    if not (names := [name for name, family in FAMILIES.items() if kind == (family.model_type or name)]):
        raise Mistake(f"{model} is a '{kind}' model. pfm loads these families: {', '.join(FAMILIES)}.")
    return FAMILIES[config["pfm_family"] if config.get("pfm_family") in names else names[0]].read_config(config, model)


def read_tokenizer(model: str) -> "Tokenizer":
    from pfm_tokenizers import Tokenizer

    with folder_of(model, TOKENIZER) as folder:
        try:
            return Tokenizer.load(folder)
        except ValueError as error:
            raise Mistake(f"{model}: {error}.") from None


def describe(folder: str, architecture: Architecture, tokenizer: "Tokenizer") -> dict[str, str]:
    """Write all of a model's files but its weights, and return their digests."""
    family = FAMILIES[architecture.family]
    config = {f"{role}_token_id": getattr(tokenizer, f"{role}_id") for role in ("bos", "eos", "pad")}
    if architecture.encoder_layers:
        config["decoder_start_token_id"] = family.decoder_start(tokenizer)
    writing = {"eos_token_id": tokenizer.stop_ids} if tokenizer.config.get("chat_template") else {}
    if tokenizer.text_size < tokenizer.vocab_size:  # a soft prompt's tokens are only for reading
        writing["suppress_tokens"] = list(range(tokenizer.text_size, tokenizer.vocab_size))
    more: dict[str, Any] = {"generation_config.json": config | writing} if writing else {}
    more["config.json"] = family.write_config(architecture) | config | {"dtype": "float32", "pfm_format": FORMAT}
    # config.json comes last, as it makes the folder a model.
    written = {name: json.dumps(content, indent=2).encode() for name, content in more.items()}
    return storage.write_folder(folder, tokenizer_files(architecture, tokenizer) | written)


def tokenizer_files(architecture: Architecture, tokenizer: "Tokenizer") -> dict[str, bytes]:
    inputs = ["input_ids", *["token_type_ids"] * (architecture.segments > 1), "attention_mask"]
    usage = {"model_max_length": architecture.context, "model_input_names": inputs}
    usage |= {"padding_side": "left"} if architecture.network == "two-stream" else {}  # it classifies the last token
    return tokenizer.files(usage)

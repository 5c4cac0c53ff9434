"""A tokenizer as the files of a Hugging Face folder define it."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import tokenizers

# In the tokenizers that we train, no token spans two words: a run of spaces, and what follows it.
WORD = " *[^ ]+| +"
_BATCH = 4096  # texts per native call: each result is a large object until we keep only its ids


class Tokenizer:
    """`definition` is `tokenizer.json`, which fixes the ids; `config` is `tokenizer_config.json`."""

    def __init__(self, definition: str, config: Mapping[str, Any]) -> None:
        self.definition = definition
        # Under any other class name `AutoTokenizer` rebuilds parts of the definition and changes ids.
        self.config = {**config, "tokenizer_class": "PreTrainedTokenizerFast"}
        self._native = tokenizers.Tokenizer.from_str(definition)
        self._native.no_padding()
        self._native.no_truncation()
        self._native.encode_special_tokens = True

        self.eos_id: int = self._special_id("eos_token")
        self.bos_id: int = self._special_id("bos_token")
        self.pad_id: int = self._special_id("pad_token")
        self.vocab_size: int = self._native.get_vocab_size()

    def _special_id(self, role: str) -> int:
        """The id of a special token; the end token stands in for one that the tokenizer lacks."""
        token = self.config[role] = self.config.get(role) or self.config.get("eos_token")
        found = self._native.token_to_id(token["content"] if isinstance(token, dict) else token or "")
        if found is None:
            raise ValueError(f"the tokenizer names no {role} that is in its vocabulary")
        return int(found)

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        def settings(name: str) -> dict[str, Any]:
            return dict(json.loads((folder / name).read_bytes())) if (folder / name).exists() else {}

        definition = (folder / "tokenizer.json").read_text("utf-8")
        config = settings("special_tokens_map.json") | settings("tokenizer_config.json")
        # GPT-2 names its end token only in the model's configuration.
        if not config.get("eos_token") and isinstance(eos := settings("config.json").get("eos_token_id"), int):
            config["eos_token"] = tokenizers.Tokenizer.from_str(definition).id_to_token(eos)
        if (template := folder / "chat_template.jinja").exists():
            config["chat_template"] = template.read_text("utf-8")
        return cls(definition, config)

    def files(self) -> dict[str, bytes]:
        """The files that `load` and `AutoTokenizer` read, by name."""
        config = json.dumps(self.config, indent=2, sort_keys=True)
        return {"tokenizer.json": self.definition.encode(), "tokenizer_config.json": config.encode()}

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone. Text that looks like a special token stays text."""
        return list(self._native.encode(text, add_special_tokens=False).ids)

    def encode_column(self, texts: pa.Array) -> pa.Array:
        """`encode` for a whole Arrow column, as a column of lists."""
        return self._column_encoder(texts)

    @functools.cached_property
    def _column_encoder(self) -> Callable[[pa.Array], pa.Array]:
        parts = json.loads(self.definition)
        ours = not parts["normalizer"] and (parts["pre_tokenizer"] or {}).get("pattern") == {"Regex": WORD}
        if not ours or not all(token["special"] for token in parts["added_tokens"]):
            return lambda texts: self._encode_all(texts.to_pylist())
        from pfm_tokenizers.bpe import ColumnEncoder  # numba is slow to import

        return ColumnEncoder(parts["model"]["vocab"], parts["model"]["merges"])

    def encode_inputs(self, texts: Sequence[str], limit: int) -> list[list[int]]:
        """Each text as a model's input: in the tokenizer's template, cut to `limit` ids, never empty."""
        return [ids[:limit] or [self.bos_id] for ids in self._encode_all(texts, template=True).to_pylist()]

    def encode_prompt(self, prompt: str) -> list[int]:
        """The ids that `transformers` gives a prompt, in which a hub tokenizer reads its special tokens."""
        native = tokenizers.Tokenizer.from_str(self.definition)
        native.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        return list(native.encode(prompt).ids) or [self.bos_id]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._native.decode(list(ids), skip_special_tokens=False))

    def _encode_all(self, texts: Sequence[str], template: bool = False) -> pa.Array:
        ids = (
            encoding.ids
            for start in range(0, len(texts), _BATCH)
            for encoding in self._native.encode_batch_fast(
                list(texts[start : start + _BATCH]), add_special_tokens=template
            )
        )
        return pa.array(ids, pa.large_list(pa.uint32()), size=len(texts))

"""A tokenizer as the files of a Hugging Face folder define it."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import tokenizers

from pfm_tokenizers.specials import SPECIALS, sentinel

if TYPE_CHECKING:
    from pfm_tokenizers.chat import Chat

# In the BPE that we train, no token spans two words: a run of spaces, and what follows it.
WORD = " *[^ ]+| +"
_BATCH = 4096  # texts per native call: each result is a large object until we keep only its ids
# For a role that a tokenizer gives to no token, the roles whose token stands in.
_STAND_INS = {"eos": ["sep", "unk"], "bos": ["cls", "eos"], "pad": ["eos"]}


class Framing(NamedTuple):
    """A special token of a template."""

    place: int  # 0 before the first text, 1 between two, 2 after the last
    id: int
    segment: int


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

        added = self._native.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: index for index, token in added.items()}
        self.specials: dict[str, int] = {token.content: index for index, token in added.items() if token.special}
        # Older models leave the names to their tokenizer's class.
        for role, token in (pair for each in SPECIALS.values() for pair in each.roles.items()):
            if token in self.specials and not self.config.get(role):
                self.config[role] = token
        self.eos_id, self.bos_id, self.pad_id = map(self._required_id, _STAND_INS)
        self.mask_id, self.unknown_id = self._id_of("mask"), self._id_of("unk")
        self.vocab_size: int = self._native.get_vocab_size()
        self.text_size: int = self.vocab_size - self.config.get("pfm_prompt_tokens", 0)  # without a soft prompt's ids

    def _id_of(self, role: str) -> int | None:
        token = self.config.get(f"{role}_token") or ""
        return self._native.token_to_id(token["content"] if isinstance(token, dict) else token) if token else None

    def _required_id(self, role: str) -> int:
        for each in (role, *_STAND_INS[role]):
            if (found := self._id_of(each)) is not None:
                self.config[f"{role}_token"] = self.config[f"{each}_token"]
                return found
        raise ValueError(f"the tokenizer names no {role}_token that is in its vocabulary")

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        def settings(name: str) -> dict[str, Any]:
            return dict(json.loads((folder / name).read_bytes())) if (folder / name).exists() else {}

        config = settings("special_tokens_map.json") | settings("tokenizer_config.json")
        if (folder / "tokenizer.json").exists():
            definition = (folder / "tokenizer.json").read_text("utf-8")
        elif (folder / "vocab.txt").exists():
            options = {"lowercase": config.get("do_lower_case", True), "strip_accents": config.get("strip_accents")}
            definition = tokenizers.BertWordPieceTokenizer(str(folder / "vocab.txt"), **options).to_str()
        else:
            raise ValueError("it has neither a tokenizer.json nor BERT's vocab.txt")
        if not config.get("eos_token") and isinstance(eos := settings("config.json").get("eos_token_id"), int):
            config["eos_token"] = tokenizers.Tokenizer.from_str(definition).id_to_token(eos)
        if (template := folder / "chat_template.jinja").exists():
            config["chat_template"] = template.read_text("utf-8")
        return cls(definition, config)

    def files(self, more_config: Mapping[str, Any] | None = None) -> dict[str, bytes]:
        """The files that `load` and `AutoTokenizer` read, by name."""
        config = json.dumps({**self.config, **(more_config or {})}, indent=2, sort_keys=True)
        return {"tokenizer.json": self.definition.encode(), "tokenizer_config.json": config.encode()}

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone. Text that looks like a special token stays text."""
        return list(self._native.encode(text, add_special_tokens=False).ids)

    def encode_column(self, texts: pa.Array) -> pa.Array:
        """`encode` for a whole Arrow column, as a column of lists."""
        return self._column_encoder(texts)

    @functools.cached_property
    def _column_encoder(self) -> Callable[[pa.Array], pa.Array]:
        def plainly(texts: pa.Array) -> pa.Array:
            return self._encode_all(texts.to_pylist())

        parts, kind = json.loads(self.definition), self.config.get("pfm_kind")
        if not kind or not all(token["special"] for token in parts["added_tokens"]):
            return plainly
        from pfm_tokenizers import bpe, wordwise  # numba is slow to import

        if kind == "bpe":
            return bpe.ColumnEncoder(parts["model"]["vocab"], parts["model"]["merges"])
        return functools.partial(wordwise.encode, plainly)

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self._encode_all(texts).to_pylist())

    def offsets(self, texts: Sequence[str]) -> list[list[tuple[int, int]]]:
        """The characters that each token of each text stands for."""
        batches = (list(texts[start : start + _BATCH]) for start in range(0, len(texts), _BATCH))
        return [each.offsets for batch in batches for each in self._native.encode_batch(batch, False, False)]

    def framed(self, ids: Sequence[int], limit: int) -> list[int]:
        """A text as a model's input: in the tokenizer's template, cut to `limit` ids, never empty."""
        before, after = ([each.id for each in self.frames[0] if each.place == place] for place in (0, 2))
        return [*before, *ids[: limit - len(self.frames[0])], *after] or [self.bos_id]

    @functools.cached_property
    def frames(self) -> tuple[list[Framing], list[Framing]]:
        """The template's tokens around one text, and around two."""
        native = tokenizers.Tokenizer(tokenizers.models.WordLevel({"text": self.vocab_size}, "text"))
        native.post_processor = self._native.post_processor
        frames: tuple[list[Framing], list[Framing]] = ([], [])
        for frame, places in zip(frames, ([0, 2], [0, 1, 2]), strict=True):
            encoding, texts = native.encode("text", "text" if 1 in places else None), 0
            for index, segment in zip(encoding.ids, encoding.type_ids, strict=True):
                texts += index == self.vocab_size
                frame += [Framing(places[texts], index, segment)] * (index != self.vocab_size)
        return frames

    @functools.cached_property
    def chat(self) -> "Chat":
        """For a tokenizer with a chat template."""
        from pfm_tokenizers.chat import Chat

        return Chat(self)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The tokens at which writing ends: that of a text, and that of the assistant's turn."""
        with suppress(ValueError):  # a template that we cannot run is reported where it is needed
            if self.config.get("chat_template") and self.chat.end_id is not None:
                return list(dict.fromkeys([self.chat.end_id, self.eos_id]))
        return [self.eos_id]

    @functools.cached_property
    def second_segment(self) -> int:
        """That of the second text of a pair."""
        return int(any(each.segment == 1 for each in self.frames[1]))

    @functools.cached_property
    def sentinels(self) -> list[int]:
        """The ids that stand for the spans which T5 leaves out."""
        names = itertools.takewhile(self.specials.__contains__, map(sentinel, itertools.count()))
        return [self.specials[name] for name in names]

    @functools.cached_property
    def tokens(self) -> list[str]:
        """The vocabulary's entries, by id."""
        return [self._native.id_to_token(index) or "" for index in range(self.vocab_size)]

    @functools.cached_property
    def spellings(self) -> list[str]:
        """What each id adds to a text, with the space before it if it begins a word."""
        anchor = self.encode("a")[-1]
        texts = self._native.decode_batch([[anchor, index] for index in range(self.vocab_size)], False)
        skipped = len(self.decode([anchor]).rstrip())
        return [text[skipped:] for text in texts]

    def words(self, text: str) -> list[str]:
        """The normalised stretches of `text` that are looked up in the vocabulary."""
        normal = self._native.normalizer.normalize_str(text) if self._native.normalizer else text
        return [word for word, _ in self._native.pre_tokenizer.pre_tokenize_str(normal)]

    def with_words(self, words: Sequence[str]) -> "Tokenizer":
        """A `word` tokenizer with more entries."""
        parts = json.loads(self.definition)
        parts["model"]["vocab"] |= {word: index for index, word in enumerate(words, self.vocab_size)}
        return Tokenizer(json.dumps(parts), self.config)

    def spelling_nats(self, text: str) -> float:
        """What the unknown words of `text` take at 8 bits a byte. Without that, it would pay to know fewer words."""
        if not isinstance(self._native.model, tokenizers.models.WordLevel | tokenizers.models.WordPiece):
            return 0
        encoding = self._native.encode(text, add_special_tokens=False)
        lost = (span for index, span in zip(encoding.ids, encoding.offsets, strict=True) if index == self.unknown_id)
        return math.log(256) * sum(len(text[start:stop].encode()) for start, stop in lost)

    def encode_prompt(self, prompt: str) -> list[int]:
        """The ids that `transformers` gives a prompt, in which a hub tokenizer reads its special tokens."""
        native = tokenizers.Tokenizer.from_str(self.definition)
        native.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        return list(native.encode(prompt).ids) or [self.bos_id]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._native.decode(list(ids), skip_special_tokens=False))

    def _encode_all(self, texts: Sequence[str]) -> pa.Array:
        batches = (list(texts[start : start + _BATCH]) for start in range(0, len(texts), _BATCH))
        ids = (each.ids for batch in batches for each in self._native.encode_batch_fast(batch, False, False))
        return pa.array(ids, pa.large_list(pa.uint32()), size=len(texts))

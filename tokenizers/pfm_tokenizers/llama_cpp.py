"""A tokenizer as the keys of a GGUF file. Raises ValueError with the cause if llama.cpp has nothing like it."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from pfm_tokenizers.tokenizer import Tokenizer

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Its name for each way in which byte-level tokenizers split a text.
_SPLITTINGS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_SPLIT % "", "ByteLevel"): "qwen2",
    (_SPLIT % "{1,3}", "ByteLevel"): "llama-bpe",
}


def add_tokenizer(writer: GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    """The vocabulary is padded to the model's `size`."""
    parts, frame = json.loads(tokenizer.definition), tokenizer.frames[0]
    if "merges" not in parts["model"] or parts["model"].get("end_of_word_suffix"):
        raise ValueError("the tokenizer is not of the kind bpe or byte-bpe")
    if [(each.place, each.id) for each in frame] not in ([], [(0, tokenizer.bos_id)]):
        raise ValueError("the tokenizer puts more around a text than a start token")
    merges = [each.split(" ") if isinstance(each, str) else each for each in parts["model"]["merges"]]
    tokens = tokenizer.tokens + [f"[PAD{index}]" for index in range(tokenizer.vocab_size, size)]
    types = [_type_of(token, tokenizer) for token in tokenizer.tokens] + [TokenType.UNUSED] * (
        size - tokenizer.vocab_size
    )

    if parts["model"].get("byte_fallback"):  # SentencePiece's way, which joins whatever gives the best score
        ranks = {"".join(merges[rank]): rank for rank in reversed(range(len(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokens[tokenizer.encode("a")[0]].startswith("▁"))
        tokens = [token if token in tokenizer.added else token.replace(" ", "▁") for token in tokens]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting(parts["pre_tokenizer"] or {"type": ""}))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_add_bos_token(bool(frame))
    writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_eot_token_id(tokenizer.stop_ids[0])
    writer.add_pad_token_id(tokenizer.pad_id)
    if tokenizer.config.get("chat_template"):
        writer.add_chat_template(tokenizer.chat.source)


def _type_of(token: str, tokenizer: Tokenizer) -> TokenType:
    if token in tokenizer.added:
        return TokenType.CONTROL if token in tokenizer.specials else TokenType.USER_DEFINED
    return TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else TokenType.NORMAL


def _splitting(pre_tokenizer: dict[str, Any]) -> str:
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    name = _SPLITTINGS.get(tuple(each.get("pattern", {}).get("Regex", each["type"]) for each in steps))
    if not name or any(each.get("add_prefix_space") for each in steps):
        raise ValueError("pfm does not know its name for the way in which this tokenizer splits a text")
    return name

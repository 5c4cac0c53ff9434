"""Change what stands around a model's input. It goes into the tokenizer's template, so `transformers` adds it too."""

from collections.abc import Sequence
from typing import Any

import tokenizers

from pfm_tokenizers.tokenizer import Framing, Tokenizer

# GPT-1 has a new token here. Ordinary text needs no new embedding, so it serves a frozen model too.
CLOSING = " =>"


def with_delimiters(tokenizer: Tokenizer) -> Tokenizer:
    """GPT-1's inputs (Radford et al., 2018): the start token, the end token between two texts, and a closing mark."""
    start, closing = Framing(0, tokenizer.bos_id, 0), [Framing(2, index, 0) for index in tokenizer.encode(CLOSING)]
    frames = [start, *closing], [start, Framing(1, tokenizer.eos_id, 0), *closing]
    return _framed(tokenizer, tokenizer.definition, frames, {})


def with_prompt(tokenizer: Tokenizer, count: int) -> Tokenizer:
    """With `count` new tokens, which stand before every input's first text."""
    ids, native = (
        range(tokenizer.vocab_size, tokenizer.vocab_size + count),
        tokenizers.Tokenizer.from_str(tokenizer.definition),
    )
    native.add_special_tokens([f"<prompt_{index}>" for index in ids])
    frames = [[*frame, *(Framing(0, index, 0) for index in ids)] for frame in tokenizer.frames]
    return _framed(tokenizer, native.to_str(), frames, {"pfm_prompt_tokens": ids.stop - tokenizer.text_size})


def _framed(tokenizer: Tokenizer, definition: str, frames: Sequence[list[Framing]], more: dict[str, Any]) -> Tokenizer:
    native = tokenizers.Tokenizer.from_str(definition)

    def template(frame: list[Framing], second: list[str]) -> list[str]:
        before, between, after = ([f"{each.id}:{each.segment}" for each in frame if each.place == n] for n in range(3))
        return [*before, "$A", *between, *second, *after]

    ids = sorted({each.id for frame in frames for each in frame})
    native.post_processor = tokenizers.processors.TemplateProcessing(
        template(frames[0], []),
        template(frames[1], [f"$B:{tokenizer.second_segment}"]),
        [{"id": str(index), "ids": [index], "tokens": [native.id_to_token(index)]} for index in ids],
    )
    config = {key: value for key, value in tokenizer.config.items() if key not in ("add_bos_token", "add_eos_token")}
    return Tokenizer(native.to_str(), config | more)

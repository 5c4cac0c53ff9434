"""The special tokens of each tradition, and where they stand around a text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Specials:
    roles: Mapping[str, str]  # as in `tokenizer_config.json`; the tokens get the first ids, in this order
    single: str = ""  # templates, as in `tokenizers.processors.TemplateProcessing`
    pair: str = ""
    sentinels: int = 0
    config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> list[str]:
        return [*dict.fromkeys(self.roles.values()), *map(sentinel, range(self.sentinels))]


def sentinel(number: int) -> str:
    return f"<extra_id_{number}>"


def _roles(**tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in tokens.items()}


_WORDS = _roles(unk="<unk>", bos="<s>", eos="</s>", pad="<pad>")  # as ARPA files name them

SPECIALS = {
    # A prompt has no use for these, so `transformers` too reads their names as text.
    "gpt": Specials(_roles(unk="<|unk|>", eos="<|endoftext|>", pad="<|pad|>"), config={"split_special_tokens": True}),
    "bert": Specials(
        _roles(pad="[PAD]", unk="[UNK]", cls="[CLS]", sep="[SEP]", mask="[MASK]"),
        "[CLS] $A [SEP]",
        "[CLS] $A [SEP] $B:1 [SEP]:1",
    ),
    "roberta": Specials(
        _roles(bos="<s>", pad="<pad>", eos="</s>", unk="<unk>", mask="<mask>", cls="<s>", sep="</s>"),
        "<s> $A </s>",
        "<s> $A </s> </s> $B </s>",
    ),
    "t5": Specials(_roles(pad="<pad>", eos="</s>", unk="<unk>", mask="<mask>"), "$A </s>", "$A </s> $B </s>", 100),
    "xlnet": Specials(
        _roles(unk="<unk>", bos="<s>", eos="</s>", cls="<cls>", sep="<sep>", pad="<pad>", mask="<mask>"),
        "$A <sep> <cls>:2",
        "$A <sep> $B:1 <sep>:1 <cls>:2",
    ),
    "words": Specials(_WORDS),
    "elmo": Specials(_WORDS, "<s> $A </s>", "<s> $A </s> $B </s>"),
}

"""Tasks: what a model is finetuned for and scored on. To add one, write its `Task` and list it here.

This table is all that a recipe needs of them, so it loads without numpy or torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pfm_core.tasks import columns, conversations


@dataclass(frozen=True)
class Kind:
    task: str  # `module:class` in this package
    roles: Mapping[str, Callable[[Any], Any]]  # the columns of an example, and what reads each one's values
    answer: str | None  # the role that a model has to find
    metrics: tuple[str, ...]
    optional: tuple[str, ...] = ()  # roles
    options: tuple[str, ...] = ()  # the settings that only some tasks have
    trains: bool = False
    usual: Mapping[str, conversations.Usual] = field(default_factory=dict)  # by role


ONLINE = ("ppo", "grpo")  # whose examples the model writes as it trains
CHATTING = ("sft", "dpo", *ONLINE)  # which leave a model that replies

_TEXT = {"text": columns.text}
_PAIR = {**_TEXT, "text_pair": columns.text}
_SHOTS, _WRITING = ("shots", "shots_from"), ("max_tokens", "stop")
_CHAT = {"system": columns.text, "prompt": conversations.prompt}
_ASKED = {"system": conversations.USUAL_SYSTEM, "prompt": conversations.USUAL_CONVERSATION}
_REWARDED = (*_WRITING, "temperature", "reward", "extract")
_HABITS = ("length", "stopped")


def _pairs(task: str, *options: str) -> Kind:
    roles = {**_CHAT, "chosen": conversations.reply, "rejected": conversations.reply}
    usual = _ASKED | {"prompt": conversations.USUAL_PROMPT}
    return Kind(task, roles, None, ("accuracy", "loss"), tuple(_CHAT), ("max_length", *options), True, usual)


def _rewarded(task: str, metrics: tuple[str, ...], *options: str, trains: bool = True) -> Kind:
    roles, optional = {**_CHAT, "answer": columns.references}, ("system", "answer")
    return Kind(task, roles, "answer", (*metrics, *_HABITS), optional, (*_REWARDED, *options), trains, _ASKED)


TASKS = {
    "classify": Kind(
        "classify:Classify",
        {**_PAIR, "label": columns.label},
        "label",
        ("accuracy", "f1", "mcc", "micro_f1"),
        optional=("text_pair",),
        options=("multi_label", "both_orders", "lm_loss"),
        trains=True,
    ),
    "regress": Kind(
        "regress:Regress",
        {**_PAIR, "label": columns.number},
        "label",
        ("spearman", "pearson", "mse"),
        optional=("text_pair",),
        options=("both_orders", "lm_loss"),
        trains=True,
    ),
    "choice": Kind(
        "choice:Choice",
        {"prompt": columns.text, "choices": columns.choices, "answer": columns.name},
        "answer",
        ("accuracy", "accuracy_norm"),
        options=(*_SHOTS, "lm_loss"),
        trains=True,
    ),
    "tag": Kind(
        "tag:Tag",
        {"tokens": columns.words, "tags": columns.words},
        "tags",
        ("f1", "precision", "recall", "accuracy"),
        options=("lm_loss",),
        trains=True,
    ),
    "answer-span": Kind(
        "answer_span:AnswerSpan",
        {"context": columns.text, "question": columns.text, "answer": columns.spans},
        "answer",
        ("f1", "exact_match"),
        options=("lm_loss",),
        trains=True,
    ),
    "seq2seq": Kind(
        "seq2seq:Seq2Seq",
        {**_TEXT, "target": columns.references},
        "target",
        ("rouge1", "rouge2", "rougeL", "bleu", "exact_match"),
        options=(*_WRITING, "beams", "lm_loss"),
        trains=True,
    ),
    "sft": Kind(
        "sft:Sft",
        {**_CHAT, "completion": conversations.reply},
        "completion",
        ("loss", "perplexity", *_HABITS),
        optional=("system", "completion"),
        options=(*_WRITING, "temperature", "max_length"),
        trains=True,
        usual={**_ASKED, "completion": conversations.USUAL_REPLY},
    ),
    "reward": _pairs("preferences:Reward"),
    "dpo": _pairs("preferences:Dpo", "beta"),
    **{name: _rewarded("rewarded:Rewarded", ("reward",), "beta", "updates", "max_kl", "samples") for name in ONLINE},
    "win-rate": _rewarded("rewarded:WinRate", ("win_rate", "reward", "rival_reward"), trains=False),
    "generate": Kind(
        "generate:Generate",
        {"prompt": columns.text, "answer": columns.references, "reasoning": columns.text},
        "answer",
        ("accuracy",),
        optional=("reasoning",),
        options=(*_SHOTS, *_WRITING, "extract", "samples", "temperature", "chat"),
    ),
    "last-word": Kind("likelihood:LastWord", _TEXT, None, ("accuracy", "perplexity"), options=_SHOTS),
    "minimal-pairs": Kind("likelihood:MinimalPairs", dict.fromkeys(("good", "bad"), columns.text), None, ("accuracy",)),
    "perplexity": Kind(
        "perplexity:Perplexity",
        _TEXT,
        None,
        ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte"),
        options=("stride",),
    ),
    "pseudo-perplexity": Kind("perplexity:PseudoPerplexity", _TEXT, None, ("pseudo_perplexity",)),
    "analogy": Kind("words:Analogy", dict.fromkeys("abcd", columns.text), "d", ("accuracy", "coverage")),
    "word-similarity": Kind(
        "words:WordSimilarity",
        {"word1": columns.text, "word2": columns.text, "score": columns.number},
        "score",
        ("spearman", "pearson", "coverage"),
    ),
}

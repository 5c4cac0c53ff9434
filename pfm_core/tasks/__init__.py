"""Tasks: what a model is finetuned for and scored on. To add one, write its `Task` and list it here.

This table is all that a recipe needs of them, so it loads without numpy or torch.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pfm_core.tasks import columns


@dataclass(frozen=True)
class Kind:
    task: str  # `module:class` in this package
    roles: Mapping[str, Callable[[Any], Any]]  # the columns of an example, and what reads each one's values
    answer: str | None  # the role that a model has to find
    metrics: tuple[str, ...]
    optional: tuple[str, ...] = ()  # roles
    options: tuple[str, ...] = ()  # the settings that only some tasks have
    trains: bool = False


_TEXT = {"text": columns.text}
_PAIR = {**_TEXT, "text_pair": columns.text}
_SHOTS, _WRITING = ("shots", "shots_from"), ("max_tokens", "stop")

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
        options=(*_WRITING, "lm_loss"),
        trains=True,
    ),
    "generate": Kind(
        "generate:Generate",
        {"prompt": columns.text, "answer": columns.references, "reasoning": columns.text},
        "answer",
        ("accuracy",),
        optional=("reasoning",),
        options=(*_SHOTS, *_WRITING, "extract", "samples", "temperature"),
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

"""Where well-known data sets keep their columns. Prompts are those of lm-eval, so that scores compare."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pfm_core.tasks.columns import Column

Record = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    tasks: tuple[str, ...]
    columns: Mapping[str, Column] = field(default_factory=dict)
    convert: Callable[[Record], Record | list[Record]] | None = None  # before `columns` apply
    header: bool | None = None
    reader: str | None = None  # `conll`, `conllu` or `lines`, whatever the file's name ends with
    labels: str | None = None  # how the name of a file with the answers ends, if it lies beside the examples
    symmetric: bool = False  # whether the order of a pair is of no account


def _hellaswag(record: Record) -> Record:
    def clean(text: str) -> str:  # of WikiHow's markup
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    prompt = f"{record['activity_label']}: {record['ctx_a']} {record['ctx_b'].capitalize()}"
    return record | {"prompt": clean(prompt), "choices": list(map(clean, record["endings"]))}


def _arc(record: Record) -> Record:
    """As on the hub, or as in LLM Foundry."""
    if "query" in record:
        return record | {"prompt": f"{record['query']}\nAnswer:", "answer": record.get("gold")}
    keys, prompt = record["choices"]["label"], f"Question: {record['question']}\nAnswer:"
    return {"prompt": prompt, "choices": record["choices"]["text"], "answer": keys.index(record["answerKey"])}


def _squad(record: Record) -> list[Record]:
    """The original's one object, or a row for each question."""
    nested = (each for article in record.get("data", ()) for each in article["paragraphs"])
    rows = [{"context": each["context"], **question} for each in nested for question in each["qas"]] or [record]
    return [row | {"answer": row["answers"]} if "answers" in row else row for row in rows]


def _dialogsum(record: Record) -> Record:
    return record | {"target": [value for key, value in record.items() if key.startswith("summary")]}


_SENTENCES: dict[str, Column] = {"text": "sentence1", "text_pair": "sentence2"}

LAYOUTS = {
    "arc": Layout(("choice",), convert=_arc),
    "blimp": Layout(("minimal-pairs",), {"good": "sentence_good", "bad": "sentence_bad"}),
    "cola": Layout(("classify",), {"text": 3, "label": 1}, header=False),
    "conll": Layout(("tag",), reader="conll"),
    "conllu": Layout(("tag",), reader="conllu"),
    "dialogsum": Layout(("seq2seq",), {"text": "dialogue"}, _dialogsum),
    "gsm8k": Layout(("generate", "grpo"), {"prompt": "Question: {question}\nAnswer:"}),
    "hellaswag": Layout(("choice",), {"answer": "label"}, _hellaswag),
    "lambada": Layout(("last-word", "perplexity")),
    "lines": Layout(("perplexity", "pseudo-perplexity", "last-word", "classify", "regress", "seq2seq"), reader="lines"),
    "mrpc": Layout(("classify",), {"text": "#1 String", "text_pair": "#2 String", "label": "Quality"}, symmetric=True),
    "piqa": Layout(
        ("choice",),
        {"prompt": "Question: {goal}\nAnswer:", "choices": ["sol1", "sol2"], "answer": "label"},
        labels="-labels.lst",
    ),
    "snli": Layout(("classify",), {**_SENTENCES, "label": "gold_label"}),
    "squad": Layout(("answer-span",), convert=_squad),
    "sst2": Layout(("classify",), {"text": "sentence"}),
    "stsb": Layout(("regress",), {**_SENTENCES, "label": "score"}, symmetric=True),
}

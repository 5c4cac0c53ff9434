"""Evaluation beside lm-eval, answers beside `transformers`, and batched generation beside its `generate`.

Both sides have their model loaded, compute in fp32, and are timed from the examples to the scores.

Usage: python benchmarks/tasks/scoring.py DATA [choice | generation | spans]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from core.peers import best_span, in_lm_eval, records_in, write_records
from pfm_core.inference.generation import Sampling, sample
from pfm_core.inference.placement import on_device
from pfm_core.inference.scoring import quietly
from pfm_core.tasks.evaluation import Result, posed_examples
from pfm_core.tasks.settings import Evaluate
from pfm_core.tasks.task import column, task_of

GPT2, TASKS = "openai-community/gpt2", Path(sys.argv[1], "tasks").resolve()


def timed(function, *arguments, **options):
    started = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - started


def report(*cells):
    print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def ours(model, **settings):
    settings = Evaluate(**settings)
    task, examples = task_of(settings), posed_examples(settings)
    result = Result(task, model.architecture, examples, task.predict(model, examples, quietly))
    return result, result.stats()["metrics"]


def choice():
    """lm-eval gets the better of two batch sizes."""
    from lm_eval.models.huggingface import HFLM

    model, peers = on_device(GPT2), [HFLM(GPT2, device="cpu", dtype="float32", batch_size=size) for size in (4, 16)]
    for layout, count, shots in (("piqa", 120, 0), ("arc", 120, 0), ("hellaswag", 32, 0), ("arc", 24, 5)):
        with tempfile.TemporaryDirectory() as folder:
            records = records_in(TASKS, layout)
            data, shown = write_records(folder, records[:count], records[count : count + shots])
            asking = {"shots": shots, "shots_from": shown} if shots else {}
            (_, found), seconds = timed(ours, model, task="choice", layout=layout, data=data, **asking)
            runs = [in_lm_eval(peer, layout, data, shown, shots) for peer in peers]
        theirs, _, their_seconds = min(runs, key=lambda run: run[2])
        report(
            layout,
            count,
            shots,
            list(found.values()),
            list(theirs.values()),
            seconds,
            their_seconds,
            their_seconds / seconds,
        )


def generation():
    """`generate` gets prompts sorted by length, and the better of two batch sizes."""
    questions = [each["question"] for each in records_in(TASKS, "gsm8k")[:64]]
    for name, template, tokens in (
        (GPT2, "Question: {}\nAnswer:", 32),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "Question: {}\nAnswer:", 32),
        ("google/flan-t5-small", "Answer step by step: {}", 32),
    ):
        model, texts = on_device(name), sorted(map(template.format, questions), key=len)
        is_decoder = not model.architecture.encoder_layers
        kind = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModelForSeq2SeqLM
        peer = kind.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left" if is_decoder else "right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        found, seconds = timed(sample, model, model.inputs(texts), Sampling(tokens))
        runs = [timed(generated, peer, tokenizer, texts, size, tokens) for size in (32, 64)]
        theirs, their_seconds = min(runs, key=lambda run: run[1])
        same = sum(map(list.__eq__, found, theirs))
        report(
            name,
            f"{same} of {len(texts)} the same",
            sum(map(len, found)),
            seconds,
            their_seconds,
            their_seconds / seconds,
        )


def generated(model, tokenizer, texts, size, tokens):
    written, end = [], tokenizer.eos_token_id
    for start in range(0, len(texts), size):
        inputs = tokenizer(texts[start : start + size], padding=True, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        new = ids[:, 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1] :].tolist()
        written += [each[: [*each, end].index(end)] for each in new]
    return written


def spans():
    name, data = "distilbert/distilbert-base-cased-distilled-squad", str(TASKS / "squad/xquad.en.json.gz")
    (result, found), seconds = timed(ours, on_device(name), task="answer-span", data=data)
    peer = (
        transformers.AutoModelForQuestionAnswering.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    pairs = zip(result.examples["question"], result.examples["context"], strict=True)
    answers, their_seconds = timed(lambda: [best_span(*peer, *pair) for pair in pairs])
    theirs = result.task.measure(result.architecture, result.examples, [{"prediction": each} for each in answers])
    same = sum(map(str.__eq__, answers, column(result.predictions)))
    report(
        "xquad.en",
        json.dumps(found),
        *(each.value for each in theirs.values()),
        f"{same} the same",
        seconds,
        their_seconds,
    )


for part in sys.argv[2:] or ["choice", "generation", "spans"]:
    {"choice": choice, "generation": generation, "spans": spans}[part]()

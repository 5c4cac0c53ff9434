"""The same examples in lm-eval and in `transformers`, for tests and benchmarks."""

import gzip
import json
import time
from pathlib import Path

import torch

from samples import write_jsonl

FILES = {
    "piqa": "piqa/valid.jsonl",
    "arc": "arc_easy/test.jsonl",
    "hellaswag": "hellaswag/hellaswag_val.jsonl",
    "lambada": "lambada/lambada_test.jsonl",
    "gsm8k": "gsm8k/test.jsonl",
}
_CHOICE = {"output_type": "multiple_choice", "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
_TASKS = {
    "piqa": _CHOICE
    | {"doc_to_text": "Question: {{goal}}\nAnswer:", "doc_to_choice": "{{[sol1, sol2]}}", "doc_to_target": "label"},
    "arc": _CHOICE | {"doc_to_text": "{{query}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "hellaswag": _CHOICE | {"doc_to_text": "{{query}}", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "lambada": {
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
        "doc_to_target": "{{' '+text.split(' ')[-1]}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
}


def records_in(tasks, layout):
    def lines(name):
        return list(map(json.loads, gzip.decompress((tasks / f"{name}.gz").read_bytes()).splitlines()))

    if layout != "piqa":
        return lines(FILES[layout])
    return [
        each | {"label": label}
        for each, label in zip(lines(FILES[layout]), lines("piqa/valid-labels.lst"), strict=True)
    ]


def write_records(folder, records, shots):
    return [
        str(write_jsonl(Path(folder, f"{name}.jsonl"), each))
        for name, each in (("data", records), ("shots", shots or records))
    ]


def in_lm_eval(model, layout, data, shots_from, shots):
    """Its scores, each example's log-likelihoods, and the seconds that it took once it had the examples."""
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.tasks.hellaswag.utils import process_docs

    files = {"data_files": {"test": data, "train": shots_from}, "cache_dir": str(Path(data).parent)}
    config = {
        "task": layout,
        "dataset_path": "json",
        "dataset_kwargs": files,
        "test_split": "test",
        "num_fewshot": shots,
    }
    config |= {"fewshot_split": "train", "fewshot_config": {"sampler": "first_n"}, **_TASKS[layout]}
    task = ConfigurableTask(config=config | ({"process_docs": process_docs} if layout == "hellaswag" else {}))
    started = time.perf_counter()
    found = lm_eval.evaluate(model, {layout: task}, bootstrap_iters=0)
    scores = {each["metric"]: found["results"][layout][f"{each['metric']},none"] for each in config["metric_list"]}
    logs = [[reply[0] for reply in each["filtered_resps"]] for each in found["samples"][layout]]
    return scores, logs, time.perf_counter() - started


@torch.no_grad()
def best_span(model, tokenizer, question, context):
    """By trying the 20 best starts with the 20 best ends in each window, as BERT's own script does."""
    windows = {"max_length": 384, "stride": 128, "truncation": "only_second", "return_overflowing_tokens": True}
    encoded, spans = tokenizer(question.lstrip(), context, return_offsets_mapping=True, **windows), []
    for window, offsets in enumerate(encoded.offset_mapping):
        output = model(torch.tensor([encoded.input_ids[window]]))
        starts, ends = output.start_logits[0], output.end_logits[0]
        inside = {at for at, text in enumerate(encoded.sequence_ids(window)) if text == 1}
        spans += [
            (float(starts[start] + ends[end]), context[offsets[start][0] : offsets[end][1]])
            for start in inside.intersection(starts.topk(20).indices.tolist())
            for end in inside.intersection(ends.topk(20).indices.tolist())
            if start <= end < start + 30
        ]
    return max(spans)[1]

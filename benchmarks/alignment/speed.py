"""SFT and DPO beside TRL: the same model, examples and examples in a step, for one pass. Uses a GPU if there is one.

Tokens are those of the whole conversations, both sides of a pair counted. The time is that of the steps, and of
scoring the reference. TRL runs as it comes, and in each way that may make it faster.

Usage: torchrun --standalone benchmarks/alignment/speed.py DATA [sft] [dpo] [--model M] [--examples N] [--batch N]
"""

import argparse
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import datasets
import torch
import torch.distributed as dist
import transformers
import trl

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("", "tokenizers")]  # so it runs uninstalled

from pfm_core.devices import keep_freed_memory
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.task import task_of
from pfm_core.training import finetuning
from pfm_core.training.pulse import Pulse
from pfm_core.training.settings import Finetune

GPU, LONGEST = torch.cuda.is_available(), 1024
FILES = {"sft": "instructions/dolly_dev.jsonl.gz", "dpo": "preferences/hh_harmless_base_test.jsonl.gz"}
PLAIN = {"gradient_checkpointing": False}
SETUPS = {
    "sft": {
        "as it comes": {},
        "like lengths together": PLAIN | {"train_sampling_strategy": "group_by_length"},
        "packed": PLAIN | {"packing": True},
        "one by one": PLAIN | {"per_device_train_batch_size": 1},
    },
    "dpo": {  # eight pairs at once without recomputing take more than 24 GB
        "as it comes": {},
        "two by two": PLAIN | {"precompute_ref_log_probs": True, "per_device_train_batch_size": 2},
        "one by one": PLAIN | {"precompute_ref_log_probs": True, "per_device_train_batch_size": 1},
    },
}


def chosen(task, tokenizer):
    """Examples that fit, as pfm and as TRL take them, and their tokens."""
    settings = Finetune(task=task, train=f"{arguments.data}/tasks/{FILES[task]}")
    examples, records = read_examples(settings.train, settings), {}
    if task == "sft":
        prompts, sides = examples["prompt"], {"completion": examples["completion"]}
    else:
        prompts, (better, worse) = task_of(settings).pairs(examples)
        sides = {"chosen": better, "rejected": worse}
    for index in random.Random(0).sample(range(len(examples)), len(examples)):
        record = {"prompt": prompts[index]} | {side: replies[index] for side, replies in sides.items()}
        lengths = [len(tokenizer.apply_chat_template(record["prompt"] + record[side])["input_ids"]) for side in sides]
        if max(lengths) <= LONGEST and len(records) < arguments.examples:
            records[index] = record, sum(lengths)
    return examples.take(list(records)), [each for each, _ in records.values()], sum(n for _, n in records.values())


def ours(task, examples):
    once, spent = finetuning.once, []

    def timed(*given):
        started, result = time.perf_counter(), once(*given)
        spent.append(time.perf_counter() - started)
        return result

    settings = Finetune(task=task, train=examples.file, epochs=1, batch_size=arguments.batch, validation=0)
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(finetuning, "once", timed):
        run = {"start": arguments.model, "train": examples, "placement": settings, "seed": 0, "pulse": Pulse()}
        return finetuning.finetune(**run, folder=folder)[1]["train_seconds"] + sum(spent)


def theirs(task, records, tokens, tokenizer, setup):
    size, step = setup.get("per_device_train_batch_size", arguments.batch), arguments.batch
    if setup.get("packing"):  # a row holds several examples
        size = step = max(1, round(tokens / len(records) * arguments.batch / LONGEST))
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": step // size, "num_train_epochs": 1}
    options |= {"use_cpu": not GPU, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    models = {
        name: transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=setup.get("dtype", "float32"))
        for name in ["model", "ref_model"][: 1 + (task == "dpo")]
    }
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{task.upper()}Config")(
            folder, **options | {k: v for k, v in setup.items() if k != "dtype"}
        )
        started, data = time.perf_counter(), datasets.Dataset.from_list(records)
        trainer = getattr(trl, f"{task.upper()}Trainer")(
            **models, args=config, train_dataset=data, processing_class=tokenizer
        )
        reference = (time.perf_counter() - started) * setup.get("precompute_ref_log_probs", False)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer.train().metrics["train_runtime"] + reference


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data")
parser.add_argument("tasks", nargs="*", default=list(FILES))
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--examples", type=int, default=1000 if GPU else 32)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--alone", action="store_true", help="Leaves TRL out.")
arguments = parser.parse_args()
os.environ["DS_ACCELERATOR"] = "cuda" if GPU else "cpu"
torch.set_num_threads(len(os.sched_getaffinity(0)))
keep_freed_memory()  # which holds for the whole process, so TRL gets it too
datasets.disable_progress_bars()
dist.init_process_group("nccl" if GPU else "gloo")
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
for task in arguments.tasks:
    examples, records, tokens = chosen(task, tokenizer)
    ours(task, examples.take(range(arguments.batch)))  # so that neither side pays for the process's first steps
    print(
        f"| {task} | pfm | {tokens / (seconds := ours(task, examples)):,.0f} tokens/s | {seconds:.1f} s |", flush=True
    )
    for name, setup in {} if arguments.alone else SETUPS[task].items():
        slower = theirs(task, records, tokens, tokenizer, setup)
        print(f"| {task} | TRL, {name} | {tokens / slower:,.0f} tokens/s | {slower / seconds:.2f}x |", flush=True)
dist.destroy_process_group()

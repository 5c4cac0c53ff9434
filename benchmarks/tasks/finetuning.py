"""Finetuning beside the Trainer of `transformers` with dynamic padding: same model, examples, batch and passes.

Each side is timed from its first step to its last. The Trainer runs as it comes, and at its fastest: in bf16 if pfm
is, with examples of like length together.

Usage: python benchmarks/tasks/finetuning.py DATA FOLDER [sst2 | mrpc] [SEEDS]
"""

import random
import statistics
import sys
from pathlib import Path

import transformers
import yaml

import pfm_flows
from pfm_core.devices import keep_freed_memory
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.settings import TaskFile
from pfm_flows.engines import server
from pfm_flows.engines.cluster import embedded_ray

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from samples import write_jsonl

MODEL, BATCH = "distilbert/distilbert-base-uncased", 32
data, folder = (Path(each).resolve() for each in sys.argv[1:3])
layout, seeds = [*sys.argv[3:4], "sst2"][0], int([*sys.argv[4:5], 1][0])
name, count = {"sst2": ("SST-2", 2560), "mrpc": ("MRPC", 1280)}[layout]


def records(file):
    columns = read_examples(f"{data}/tasks/glue/{name}/{file}.tsv.gz", TaskFile(task="classify", layout=layout)).columns
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


train, dev = random.Random(0).sample(records("train"), count), records("dev")
write_jsonl(folder / "train.jsonl", train)
write_jsonl(folder / "dev.jsonl", dev)


def ours(seed):
    finetune = {"task": "classify", "train": "train.jsonl", "epochs": 1, "batch_size": BATCH, "validation": 0}
    recipe = {"seed": seed, "pretrain": {"from": MODEL}, "finetune": {"it": finetune}}
    (folder / "recipe.yaml").write_text(
        yaml.safe_dump(recipe | {"evaluate": {"it": {"task": "classify", "data": "dev.jsonl"}}})
    )
    stages = pfm_flows.run(folder / "recipe.yaml")["stages"]
    stats = stages["finetune.it"]["stats"]
    return stats["train_seconds"], stages["evaluate.it"]["stats"]["metrics"]["accuracy"], stats["precision"]


def theirs(seed, **options):
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def encoded(rows):
        return [{**tokenizer(row["text"], row.get("text_pair")), "label": int(row["label"])} for row in rows]

    usual = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1, "save_strategy": "no", "seed": seed}
    arguments = transformers.TrainingArguments(folder / "trainer", use_cpu=True, disable_tqdm=True, **usual, **options)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    trainer = transformers.Trainer(model, arguments, train_dataset=encoded(train), processing_class=tokenizer)
    seconds, found = trainer.train().metrics["train_runtime"], trainer.predict(encoded(dev))
    return seconds, float((found.predictions.argmax(1) == found.label_ids).mean())


with embedded_ray(), server.connection():
    runs = {"pfm": [ours(seed) for seed in range(seeds)]}
keep_freed_memory()  # as pfm does
bf16 = runs["pfm"][0][2] == "bf16"
runs["Trainer, fastest"] = [theirs(seed, bf16=bf16, train_sampling_strategy="group_by_length") for seed in range(seeds)]
runs["Trainer, same precision"] = [theirs(0, bf16=bf16)]
runs["Trainer, as it comes"] = [theirs(0)]
for side, each in runs.items():
    seconds = statistics.fmean(run[0] for run in each)
    print(f"| {name} | {side} | {seconds:.1f} s | {', '.join(f'{run[1]:.3f}' for run in each)} |", flush=True)

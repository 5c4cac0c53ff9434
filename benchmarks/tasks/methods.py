"""Each task and method on real data through `pfm run`, with the default rates and a part of one pass.

Usage: python benchmarks/tasks/methods.py DATA FOLDER [NAME ...]
"""

import sys
from pathlib import Path

import yaml

import pfm_flows
from pfm_flows.engines import server
from pfm_flows.engines.cluster import embedded_ray

data, folder = (Path(each).resolve() for each in sys.argv[1:3])
folder.mkdir(exist_ok=True)
BERT, GPT, T5 = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2", "google-t5/t5-small"

# The task, its layout, the file to train on and the one to score, and the share of a pass.
SETS = {
    "sst2": ("classify", "sst2", "glue/SST-2/train.tsv", "glue/SST-2/dev.tsv", 0.03),
    "stsb": ("regress", "stsb", "glue/STS-B/train.tsv", "glue/STS-B/dev.tsv", 0.2),
    "conll": ("tag", "conll", "conll2003/eng.train", "conll2003/eng.testb", 0.1),
    "squad": ("answer-span", "squad", "squad/train_sample.json", "squad/xquad.en.json", 0.15),
    "dialogsum": (
        "seq2seq",
        "dialogsum",
        "summarization/dialogsum.dev.jsonl",
        "summarization/dialogsum.test.jsonl",
        0.4,
    ),
}
RUNS = {
    "lora": (BERT, "sst2", {"method": "lora"}),
    "prompt": (BERT, "sst2", {"method": "prompt"}),
    "frozen": (BERT, "sst2", {"method": "frozen"}),
    "regress": (BERT, "stsb", {}),
    "tag": (BERT, "conll", {}),
    "span": (BERT, "squad", {"batch_size": 8}),
    "decoder": (GPT, "sst2", {"method": "lora", "lm_loss": 0.5}),
    "decoder-summaries": (GPT, "dialogsum", {"batch_size": 4}),
    "summaries": (T5, "dialogsum", {"batch_size": 4, "method": "lora"}),
}

with embedded_ray(), server.connection():
    for name in sys.argv[3:] or RUNS:
        start, corpus, more = RUNS[name]
        task, layout, train, dev, epochs = SETS[corpus]
        file = {"task": task, "layout": layout}
        finetune = file | {"train": f"{data}/tasks/{train}.gz", "epochs": epochs, "validation": 0} | more
        limit = (
            {"limit": 50, "max_tokens": 48} if task == "seq2seq" else {"limit": 200 if task == "answer-span" else 872}
        )
        recipe = {"pretrain": {"from": start}, "finetune": {"it": finetune}}
        recipe["evaluate"] = {"it": file | {"data": f"{data}/tasks/{dev}.gz"} | limit}
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        stages = pfm_flows.run(folder / "recipe.yaml")["stages"]
        trained, scored = stages["finetune.it"]["stats"], stages["evaluate.it"]["stats"]
        scores = ", ".join(f"{metric} {value:.3f}" for metric, value in scored["metrics"].items())
        print(f"| {name} | {trained['steps']} steps | {trained['train_seconds']:.0f} s | {scores} |", flush=True)

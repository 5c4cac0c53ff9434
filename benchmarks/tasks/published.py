"""Published scores, through `pfm eval`.

Usage: python benchmarks/tasks/published.py DATA [NAME ...]
"""

import json
import subprocess
import sys
import time

GPT2 = "openai-community/gpt2"
SETS = {
    "lambada": (GPT2, "last-word lambada/lambada_test.jsonl.gz", {"accuracy": 0.3256, "perplexity": 40.06}),
    "piqa": (GPT2, "choice piqa/valid.jsonl.gz --layout piqa", {"accuracy": 0.6289, "accuracy_norm": 0.6251}),
    "arc": (GPT2, "choice arc_easy/test.jsonl.gz --layout arc", {"accuracy": 0.4381, "accuracy_norm": 0.3948}),
    "sst2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "classify glue/SST-2/dev.tsv.gz --layout sst2",
        {"accuracy": 0.9106},
    ),
    "conll": ("dslim/bert-base-NER", "tag conll2003/eng.testb.gz --layout conll", {"f1": 0.913}),
    "hellaswag": (
        GPT2,
        "choice hellaswag/hellaswag_val.jsonl.gz --layout hellaswag",
        {"accuracy": 0.2892, "accuracy_norm": 0.3114},
    ),
}

for name in sys.argv[2:] or SETS:
    model, arguments, published = SETS[name]
    task, file, *more = arguments.split()
    command = ["eval", model, "--task", task, "--data", f"{sys.argv[1]}/tasks/{file}", *more, "--json"]
    started = time.perf_counter()
    answer = json.loads(subprocess.run([sys.executable, "-m", "pfm_flows", *command], capture_output=True).stdout)
    scores = ", ".join(f"{metric} {answer['metrics'][metric]:.4f} ({value})" for metric, value in published.items())
    print(f"| {name} | {answer['examples']} | {scores} | {time.perf_counter() - started:.0f} s |", flush=True)

"""Each family's cost and quality through `pfm run`, and what pretraining does for an encoder on SST-2.

Usage: python benchmarks/families.py DATA FOLDER [FAMILY ... | encoder]
"""

import gzip
import itertools
import random
import statistics
import sys
from pathlib import Path

import yaml

import pfm_core
import pfm_flows
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.folder import save_model
from pfm_flows.engines import server
from pfm_flows.engines.cluster import embedded_ray

NEURAL = "qwen3 gpt1 transformer-xl nnlm elmo modernbert bert roberta spanbert albert electra xlnet t5 bart"
COUNTED = "ngram word2vec glove"
EXAMPLES = 8000  # of SST-2's

data, folder = (Path(each).resolve() for each in sys.argv[1:3])
folder.mkdir(exist_ok=True)
header, *rows = gzip.decompress((data / "tasks/glue/SST-2/train.tsv.gz").read_bytes()).decode().splitlines()
rows = random.Random(0).sample(rows, EXAMPLES)
for count in (1000, EXAMPLES):
    (folder / f"train-{count}.tsv").write_text("\n".join([header, *rows[:count]]))
SENTIMENT = {"task": "classify", "columns": {"text": "sentence"}}
SST2 = {
    "finetune": {"sst2": SENTIMENT | {"train": f"train-{EXAMPLES}.tsv", "epochs": 1, "validation": 0}},
    "evaluate": {"sst2": SENTIMENT | {"data": str(data / "tasks/glue/SST-2/dev.tsv.gz")}},
}
WORDS = {
    "analogy": {"task": "analogy", "data": str(data / "tasks/words/questions-words.txt.gz")},
    "wordsim": {"task": "word-similarity", "data": str(data / "tasks/words/wordsim353.tsv.gz")},
}
CORPUS = {"sources": {"all": str(data / "corpus/*.jsonl.gz")}}


def run(**sections):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(sections))
    return {name: stage["stats"] for name, stage in pfm_flows.run(folder / "recipe.yaml")["stages"].items()}


def report(*cells):
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def family(name):
    if name in COUNTED.split():
        stages = run(**CORPUS, pretrain={"model": {"family": name}}, evaluate=WORDS if name != "ngram" else {})
    else:
        model = {"family": name, "width": 128, "context": 128} | ({} if name in ("nnlm", "elmo") else {"layers": 3})
        stages = run(**CORPUS, **SST2, pretrain={"model": model, "tokens": "1M", "compile": False})
    stats = stages["pretrain"]
    held_out = stats.get("held_out") or {"bits per byte": stats.get("bits_per_byte")}
    scores = [next(iter(each["metrics"].values())) for each in stages.values() if "metrics" in each]
    losses = ", ".join(f"{term} {loss:.2f}" for term, loss in held_out.items() if loss)
    report(name, stats["parameters"] / 1e6, round(stats["train_seconds"]), losses, *scores)


def encoder():
    model = {"family": "modernbert", "layers": 3, "width": 128, "context": 128}
    pretrain = {"model": model, "tokens": "24M"}
    stats = run(**CORPUS, pretrain=pretrain, tokenizer={"kind": "wordpiece", "lowercase": True})["pretrain"]
    report("pretraining", round(stats["train_seconds"]), stats["held_out"])
    pfm_flows.export(folder / "recipe.yaml", "pretrain", folder / "pretrained")
    trained = pfm_core.load(folder / "pretrained")
    save_model(Blueprint.new(trained.architecture, trained.tokenizer, 0).build(), str(folder / "untrained"))
    for (examples, epochs), start in itertools.product(((1000, 3), (EXAMPLES, 1)), ("untrained", "pretrained")):
        finetune = {"sst2": SENTIMENT | {"train": f"train-{examples}.tsv", "epochs": epochs, "validation": 0}}
        runs = [run(**SST2 | {"finetune": finetune}, pretrain={"from": start}, seed=seed) for seed in range(3)]
        accuracies = [each["evaluate.sst2"]["metrics"]["accuracy"] for each in runs]
        report(examples, start, *accuracies, statistics.fmean(accuracies))


with embedded_ray(), server.connection():
    for name in sys.argv[3:] or [*NEURAL.split(), *COUNTED.split(), "encoder"]:
        encoder() if name == "encoder" else family(name)

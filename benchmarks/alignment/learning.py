"""That each stage learns, on real data through `pfm run`, scored on prompts that it has not seen. Draws curves.png.

Usage: python benchmarks/alignment/learning.py DATA FOLDER [dolly] [harmless] [sentiment] [arithmetic]
"""

import gzip
import itertools
import random
import sys
from pathlib import Path

import numpy as np
import yaml

import pfm_flows
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.settings import TaskFile
from pfm_flows.engines import server
from pfm_flows.engines.cluster import embedded_ray
from pfm_flows.summary import headline

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from samples import read_jsonl, write_jsonl

data, folder = (Path(each).resolve() for each in sys.argv[1:3])
folder.mkdir(exist_ok=True)
GPT, BERT = "distilbert/distilgpt2", "distilbert/distilbert-base-uncased"
SENTIMENT, ONE_PASS = f"{BERT}-finetuned-sst-2-english", {"epochs": 1, "batch_size": 16}


def run(name, start, finetune, evaluate):
    recipe = {"name": name, "pretrain": {"from": start}, "finetune": finetune, "evaluate": evaluate}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
    stages = pfm_flows.run(folder / f"{name}.yaml")["stages"]
    for stage, report in stages.items():
        print(f"| {name} | {stage} | {report['seconds']:.0f} s | {headline(stage, report)} |", flush=True)
    return stages


def curve(stages, finetune, key):
    return [
        (each["step"], each[key])
        for each in read_jsonl(f"{stages[f'finetune.{finetune}']['path']}/metrics.jsonl")
        if key in each
    ]


def dolly():
    train, dev = (f"{data}/tasks/instructions/dolly_{name}.jsonl.gz" for name in ("dev", "valid"))
    sft, training = {"task": "sft", "max_length": 256}, {"train": train, "validation": "5%", "validate_every": 10}
    scoring = sft | {"data": dev}
    writing = scoring | {"limit": 64, "max_tokens": 200, "temperature": 0.7}
    evaluate = {"before": scoring, "sft": scoring, "writing-before": writing, "writing": writing | {"of": "sft"}}
    stages = run("dolly", GPT, {"sft": sft | training | ONE_PASS}, evaluate)
    return {"SFT: validation loss": curve(stages, "sft", "validation")}


def harmless():
    pairs = gzip.decompress((data / "tasks/preferences/hh_harmless_base_test.jsonl.gz").read_bytes()).splitlines(True)
    for name, part in {"pairs": pairs[:-500], "pairs-dev": pairs[-500:]}.items():
        (folder / f"{name}.jsonl").write_bytes(b"".join(part))
    reward = {"task": "reward", "max_length": 72}
    finetune = {"reward": reward | ONE_PASS | {"train": "pairs.jsonl"}}
    stages = run("harmless", BERT, finetune, {"reward": reward | {"data": "pairs-dev.jsonl"}})
    return {"Reward: validation accuracy": curve(stages, "reward", "validation")}


def sentiment():
    """The reward stage prefers the rest of a positive review to that of a negative one. Another model judges."""

    def reviews(file):
        found = read_examples(f"{data}/tasks/glue/SST-2/{file}.tsv.gz", TaskFile(task="classify", layout="sst2"))
        return [
            (words, label)
            for words, label in zip(map(str.split, found["text"]), found["label"], strict=True)
            if len(words) > 11
        ]

    held_out = dict.fromkeys(" ".join(words[:4]) for words, _ in reviews("dev")[:256])
    train = [each for each in reviews("train") if " ".join(each[0][:4]) not in held_out]
    random.Random(0).shuffle(train)
    prompts = [" ".join(words[:4]) for words, _ in train[-1200:]]
    bad, good = ([" " + " ".join(words[4:]) for words, label in train if label == wanted] for wanted in "01")
    pairs = zip(prompts, good, bad, strict=False)
    write_jsonl(
        folder / "reviews.jsonl", [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in pairs]
    )
    write_jsonl(folder / "reviews-dev.jsonl", [{"prompt": each} for each in held_out])
    file = {"train": "reviews.jsonl"}
    judged = {"task": "win-rate", "data": "reviews-dev.jsonl", "against": "pretrain", "reward": SENTIMENT}
    stages = run(
        "sentiment",
        GPT,
        {
            "reward": file | {"task": "reward", "epochs": 1},
            "ppo": file | {"task": "ppo", "reward": "reward", "max_tokens": 20, "steps": 60},
            "dpo": file | {"task": "dpo", "epochs": 1},
        },
        {name: judged | {"of": name, "max_tokens": 20, "temperature": 1} for name in ("ppo", "dpo")},
    )
    for name in ("ppo", "dpo"):
        rows = read_jsonl(f"{stages[f'evaluate.{name}']['path']}/predictions.jsonl")
        before, after = (np.mean([each[key] > 0 for each in rows]) for key in ("rival_reward", "reward"))
        print(f"| sentiment | {name} | positive continuations | {before:.3f} to {after:.3f} |", flush=True)
    return {"PPO: reward": curve(stages, "ppo", "reward"), "PPO: KL of a reply": curve(stages, "ppo", "kl")}


def arithmetic():
    sums = list(itertools.product(range(10, 100), repeat=2))
    random.Random(0).shuffle(sums)
    records = [{"question": f"What is {a} + {b}?", "answer": a + b} for a, b in sums if a <= b]
    write_jsonl(folder / "sums.jsonl", records[256:])
    write_jsonl(folder / "sums-dev.jsonl", records[:256])
    grpo = {"task": "grpo", "max_tokens": 20}
    stages = run(
        "arithmetic",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"grpo": grpo | {"train": "sums.jsonl", "batch_size": 8, "steps": 24}},
        {"grpo": grpo | {"data": "sums-dev.jsonl", "against": "pretrain"}},
    )
    return {
        "GRPO: share of right replies": curve(stages, "grpo", "reward"),
        "GRPO: KL of a reply": curve(stages, "grpo", "kl"),
    }


def draw(curves):
    from matplotlib.figure import Figure

    figure = Figure((1.7 * len(curves) + 1, 4.6), layout="constrained")
    panels = figure.subplots(2, (len(curves) + 1) // 2, squeeze=False).T.flat
    for axes, (title, points) in zip(panels, curves.items(), strict=False):
        axes.plot(*zip(*points, strict=True), marker=".")
        axes.set(title=title, xlabel="step")
    figure.savefig(folder / "curves.png", dpi=80)


parts = {part.__name__: part for part in (dolly, harmless, sentiment, arithmetic)}
with embedded_ray(), server.connection():
    draw({title: points for name in sys.argv[3:] or parts for title, points in parts[name]().items()})

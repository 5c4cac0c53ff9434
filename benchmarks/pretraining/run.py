"""Pretraining beside its peers, on one GPU if there is one, and otherwise on the CPU. Needs neither Ray nor Prefect.

Usage: torchrun --standalone benchmarks/pretraining/run.py DATA [race] [trainer] [rates] [peak]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("", "tokenizers")]  # so it runs uninstalled

import baselines
import ours
from corpus import Corpus

from pfm_core.models.settings import Shape
from pfm_core.training.acceleration import keep_freed_memory

H100_FLOPS = 989e12  # dense bf16
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# A shape, and the baselines' tokens, sequences in a step, and learning rates.
RACES = [
    ({"layers": 4, "width": 128, "context": 128}, 2_000_000, 16, [1.5e-3, 3e-3, 6e-3]),
    ({"layers": 4, "width": 256, "context": 256}, 2_000_000, 8, [7e-4, 1.4e-3, 2.8e-3]),
]
if GPU:
    RACES = [({"size": "125m"}, 20_000_000, 32, [4e-4, 8e-4, 1.6e-3])]


def report(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def race(corpus, peers):
    """Seconds until pfm, with its defaults, is below the best final held-out loss of each baseline."""
    for shape, tokens, batch_size, rates in RACES:
        llama = Shape(family="llama", **shape).architecture(shape.get("size", "1m"), corpus.tokenizer.vocab_size)
        batches = corpus.batches(llama.context, batch_size, tokens // (batch_size * llama.context))
        runs = {}
        for peer in peers:

            def train(rate, setup, steps=None, peer=peer, llama=llama, batches=batches):
                some = [each[:steps] for each in batches]
                return baselines.train(peer, llama, some, rate, DEVICE, batches[0].shape[1], **setup)

            setup = min(baselines.setups(DEVICE, peer), key=lambda setup: train(rates[0], setup, 15)[1])
            finals = []
            for rate in rates:
                model, seconds = train(rate, setup)
                finals.append((corpus.loss(model, llama.context, DEVICE), seconds))
                report(shape, peer, setup, f"rate {rate}", f"loss {finals[-1][0]:.3f}", f"{seconds:.0f} s")
            target, seconds = min(finals)[0], min(seconds for _, seconds in finals)
            for share in (0.25, 0.29, 0.33, 0.38, 0.44, 0.5, 0.6, 0.75, 1):
                run = runs[share] = runs.get(share) or ours.train(corpus, model=shape, tokens=int(share * tokens))
                took = run.stats["train_seconds"]
                report(shape, "pfm", f"{run.stats['tokens']:,} tokens", f"loss {run.loss:.3f}", f"{took:.0f} s")
                if run.loss <= target:
                    report(shape, f"{seconds / took:.2f}x sooner than {peer}")
                    break


def trainer(corpus, peers):
    """Tokens per second beside `transformers.Trainer`, for one Qwen3 with AdamW, each in its fastest set-up."""
    for shape, _, batch_size, _ in RACES:
        qwen = Shape(**shape).architecture(shape.get("size", "1m"), corpus.tokenizer.vocab_size)
        ids, step = corpus.batches(qwen.context, batch_size, 60)[0], batch_size * qwen.context
        setup = max(
            baselines.setups(DEVICE), key=lambda s: baselines.trainer_rate(qwen, ids[:16], DEVICE, batch_size, **s)
        )
        settings = {"model": shape, "optimizer": "adamw", "tokens": 60 * step, "batch_tokens": step, "score": False}
        turns = [
            (
                baselines.trainer_rate(qwen, ids, DEVICE, batch_size, **setup),
                *(ours.train(corpus, compile=compiled, **settings).tokens_per_second for compiled in (True, False)),
            )
            for _ in range(2)
        ]
        theirs, compiled, eager = map(max, zip(*turns, strict=True))
        rates = f"Trainer {theirs:,.0f}", f"pfm {compiled:,.0f}", f"pfm uncompiled {eager:,.0f}"
        report(shape, setup, *rates, f"{max(compiled, eager) / theirs:.2f}x")


def rates(corpus, peers):
    """The held-out loss at half, once and twice the default learning rates, for several widths."""
    for width in (384, 768, 1536) if GPU else (64, 128, 256, 512):
        shape = {"layers": 12 if GPU else 2, "width": width, "context": 1024 if GPU else 128}
        budget = {"model": shape, "tokens": "10M" if GPU else "400k"}
        losses = [ours.train(corpus, learning_rate=0.02 * factor, **budget).loss for factor in (0.5, 1, 2)]
        report(f"width {width}", *(f"{loss:.3f}" for loss in losses))


def peak(corpus, peers):
    """GPT-2 124M's tokens per second, and the utilisation of an H100 at 1B, in steps of 524,288 tokens."""
    for shape, vocab_size, steps in (({"family": "gpt2", "size": "125m"}, 50257, 24), ({"size": "1b"}, 32768, 8)):
        settings = {"model": shape, "tokens": steps << 19, "batch_tokens": 1 << 19, "compile": True}
        run = ours.train(corpus, vocab_size, score=False, **settings)
        flops = Shape(**shape).architecture(shape["size"], vocab_size).training_flops_per_token
        rate = run.tokens_per_second
        report(shape, f"{rate:,.0f} tokens/s", f"{rate * flops / H100_FLOPS:.1%} of an H100", run.stats["micro_batch"])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (race, trainer, rates, peak)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("parts", nargs="*", default=["peak", "race", "trainer"] if GPU else ["race", "trainer"])
    parser.add_argument("--peers", nargs="+", choices=baselines.MODELS, default=list(baselines.MODELS)[: 1 + GPU])
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = DEVICE.type
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    keep_freed_memory()  # which holds for the whole process, so the peers get it from the start
    dist.init_process_group("nccl" if GPU else "gloo")
    with tempfile.TemporaryDirectory() as folder:
        corpus = Corpus(arguments.data, folder, 32768 if GPU else 4096)
        for part in arguments.parts:
            parts[part](corpus, arguments.peers)
    dist.destroy_process_group()

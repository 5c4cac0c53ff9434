"""Pretraining beside its peers, on one GPU if there is one, and otherwise on the CPU. Needs neither Ray nor Prefect.

Usage: torchrun --standalone benchmarks/pretraining/run.py DATA [race] [trainer] [rates] [peak]
"""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch._inductor.utils import fresh_cache

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("", "tokenizers")]  # so it runs uninstalled

import baselines
import ours
from corpus import Corpus

from pfm_core.devices import keep_freed_memory
from pfm_core.models.settings import Shape

H100_FLOPS = 989e12  # dense bf16
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# A shape, and the baselines' tokens, sequences in a step, and learning rates.
RACES = [
    ({"layers": 4, "width": 128, "context": 128}, 2_000_000, 16, [2e-3, 3e-3, 4.5e-3]),
    ({"layers": 4, "width": 192, "context": 256}, 1_500_000, 8, [1e-3, 1.5e-3, 2.2e-3]),
]
TRAINED = [(RACES[0][0], 16), ({"size": "5m"}, 4)]  # a shape, and the sequences in a step
if GPU:
    RACES, TRAINED = [({"size": "125m"}, 20_000_000, 32, [4e-4, 8e-4, 1.6e-3])], [({"size": "125m"}, 32)]


def report(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def best_baseline(corpus, peer, shape, tokens, batch_size, rates):
    """The lowest final loss, and the seconds of a run: in the fastest steps, and at least in all, from a cold start."""
    llama = Shape(family="llama", **shape).architecture(shape.get("size", "1m"), corpus.tokenizer.vocab_size)
    batches = corpus.batches(llama.context, batch_size, tokens // (batch_size * llama.context))

    def train(rate, setup, steps=None):
        return baselines.train(peer, llama, [each[:steps] for each in batches], rate, DEVICE, **setup)

    # Short trials choose among the rest, and whole runs whether compiling pays.
    trials = sorted(baselines.setups(DEVICE, peer), key=lambda setup: train(rates[0], setup, 12)[1])
    compiled, eager = (next(setup for setup in trials if setup["compiled"] == wanted) for wanted in (True, False))
    with fresh_cache():
        compiling = train(rates[0], compiled, 1)[2]
    finals = []
    for rate, setup in zip(rates, itertools.cycle([compiled, eager])):
        model, seconds, _ = train(rate, setup)
        finals.append((corpus.loss(model, llama.context, DEVICE), seconds, seconds + compiling * setup["compiled"]))
        report(shape, peer, setup, f"rate {rate}", "loss {:.3f}, {:.0f} s, {:.0f} s in all".format(*finals[-1]))
    return map(min, zip(*finals, strict=True))


def race(corpus, peers):
    """How much sooner pfm is at a baseline's best final loss: by default, and with both sides compiled beforehand."""
    for (shape, tokens, *rest), peer in itertools.product(RACES, peers):
        target, in_steps, in_all = best_baseline(corpus, peer, shape, tokens, *rest)
        budget = tokens // 4
        while True:
            run = ours.train(corpus, model=shape, tokens=budget, compile=True)
            steps = run.stats["train_seconds"] - run.first_step_seconds
            report(shape, "pfm", f"{run.stats['tokens']:,} tokens", f"loss {run.loss:.3f}", f"{steps:.0f} s")
            if run.loss <= target:
                break
            budget = int(budget * (1.02 + min(run.loss - target, 0.5) * 2.2))  # about what that much loss takes
        with fresh_cache():
            run = ours.train(corpus, model=shape, tokens=budget)
        report(shape, "pfm's defaults", f"loss {run.loss:.3f}", f"{run.stats['train_seconds']:.0f} s")
        report(shape, peer, f"{in_all / run.stats['train_seconds']:.2f}x in all", f"{in_steps / steps:.2f}x in steps")


def trainer(corpus, peers):
    """Tokens per second beside `transformers.Trainer`, for one Qwen3 with AdamW, each in its fastest set-up."""
    for shape, batch_size in TRAINED:
        qwen = Shape(**shape).architecture(shape.get("size", "1m"), corpus.tokenizer.vocab_size)
        ids, step = corpus.batches(qwen.context, batch_size, 30)[0], batch_size * qwen.context
        trials = [(baselines.trainer_rate(qwen, ids[:8], DEVICE, **setup), setup) for setup in baselines.setups(DEVICE)]
        setup = max(trials, key=lambda trial: trial[0])[1]
        settings = {"model": shape, "optimizer": "adamw", "tokens": 30 * step, "batch_tokens": step, "compile": True}
        theirs, pfm = [], []
        for _ in range(2):
            theirs.append(baselines.trainer_rate(qwen, ids, DEVICE, **setup))
            pfm.append(ours.train(corpus, score=False, **settings).tokens_per_second)
        usual = next(rate for rate, each in trials if each["bf16"] == GPU and not each["compiled"])
        rates = f"Trainer {max(theirs):,.0f} ({usual:,.0f} as it comes)", f"pfm {max(pfm):,.0f}"
        report(shape, setup, *rates, f"{max(pfm) / max(theirs):.2f}x")


def rates(corpus, peers):
    """The held-out loss at half, once and twice the default learning rates, for several widths."""
    for width in (384, 768, 1536) if GPU else (64, 128, 256):
        shape = {"layers": 12 if GPU else 2, "width": width, "context": 1024 if GPU else 128}
        budget = {"model": shape, "tokens": "10M" if GPU else "300k"}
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

"""Masked and span-corruption pretraining beside `transformers.Trainer`: the same model, documents and optimiser.

Usage: torchrun --standalone benchmarks/pretraining/denoising.py DATA [FAMILY ...]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import transformers

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("", "tokenizers")]  # so it runs uninstalled

import baselines
import ours
from corpus import Corpus

from pfm_core import storage
from pfm_core.devices import keep_freed_memory
from pfm_core.models.families import FAMILIES
from pfm_core.models.settings import Shape

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
SHAPE, VOCABULARY, BATCH, STEPS = {"layers": 4, "width": 256, "context": 512}, 32768, 32, 6
if GPU:
    SHAPE, VOCABULARY, BATCH, STEPS = {"size": "125m", "context": 512}, 32768, 128, 60


def span_corruption(tokenizer, sentinels, random):
    """`transformers` has no collator for it, so each example is corrupted, and `DataCollatorForSeq2Seq` pads."""
    pad = transformers.DataCollatorForSeq2Seq(tokenizer)

    def corrupt(ids):
        noise = max(1, round(0.15 * len(ids)))
        spans = max(1, round(noise / 3))
        sizes = [random.multinomial(total - spans, [1 / spans] * spans) + 1 for total in (len(ids) - noise, noise)]
        runs, inputs, labels = np.split(ids, np.stack(sizes, 1).cumsum()), [], []
        for sentinel, kept, dropped in zip(sentinels, runs[::2], runs[1::2], strict=False):
            inputs += [*kept.tolist(), sentinel]
            labels += [sentinel, *dropped.tolist()]
        return {"input_ids": [*inputs, tokenizer.eos_token_id], "labels": [*labels, tokenizer.eos_token_id]}

    return lambda examples: pad([corrupt(each["input_ids"][:-1]) for each in examples])


def peer(corpus, architecture, joined, steps, attention, **setup):
    """Tokens of text per second. Each document is cut into rows, unless all are `joined` first."""
    family, random = FAMILIES[architecture.family], np.random.default_rng(0)
    storage.write_folder(str(corpus.folder), corpus.tokenizer.files())
    tokenizer = transformers.AutoTokenizer.from_pretrained(corpus.folder)
    room = architecture.context - len(corpus.tokenizer.frames[0])
    documents = corpus.tokens.take(random.permutation(len(corpus.tokens))[:4000]).to_pylist()
    documents = [[token for ids in documents for token in ids]] if joined else documents
    rows = [ids[at : at + room] for ids in documents for at in range(0, len(ids) - 1, room)]
    rows = [rows[index] for index in random.permutation(len(rows))[: steps * BATCH]]
    examples = [{"input_ids": corpus.tokenizer.framed(row, architecture.context)} for row in rows]

    ids = {"pad_token_id": tokenizer.pad_token_id, "decoder_start_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.for_model(**family.write_config(architecture) | ids, attn_implementation=attention)
    model = getattr(transformers, family.classes[architecture.output])(config)
    if architecture.encoder_layers:
        collator = span_corruption(tokenizer, corpus.tokenizer.sentinels, random)
    else:
        rate = family.options.get("rate", 0.15)
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=rate)
    return (
        np.mean(list(map(len, rows)))
        * BATCH
        * baselines.trainer_steps(model, examples, collator, BATCH, DEVICE, **setup)
    )


def compare(corpus, family):
    shape = {"family": family, **SHAPE}
    architecture = Shape(**shape).architecture(shape.get("size", "1m"), corpus.tokenizer.vocab_size)
    parts = 1 if GPU or architecture.encoder_layers else 8  # or an encoder's logits, 2 GB, would slow a CPU down
    plain = [
        {"bf16": True, "attention": each, "compiled": False, "parts": parts} for each in ("sdpa", "eager")[: 2 - GPU]
    ]
    best = max(plain, key=lambda setup: peer(corpus, architecture, False, 3, **setup))
    step = BATCH * architecture.context
    settings = {"model": shape, "optimizer": "adamw", "tokens": STEPS * step, "batch_tokens": step}
    settings["objective"] = "span-corruption" if architecture.encoder_layers else "mlm"
    contestants = {
        "Trainer as it comes": lambda: peer(corpus, architecture, False, 3, "sdpa", bf16=GPU, compiled=False),
        f"Trainer in bf16 with {best['attention']}": lambda: peer(corpus, architecture, False, STEPS, **best),
        "the same on joined documents": lambda: peer(corpus, architecture, True, STEPS, **best),
        "the same compiled": lambda: peer(corpus, architecture, True, STEPS, **best | {"compiled": True}),
        "pfm": lambda: ours.train(corpus, score=False, compile=False, **settings).tokens_per_second,
        "pfm compiled": lambda: ours.train(corpus, score=False, compile=True, **settings).tokens_per_second,
    }
    for name, rate in contestants.items():
        print(f"| {family} | {name} | {rate():,.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("families", nargs="*", default=["bert", "t5"])
    arguments = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = DEVICE.type
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    keep_freed_memory()  # which holds for the whole process, so the peer gets it from the start
    dist.init_process_group("nccl" if GPU else "gloo")
    for family in arguments.families:
        with tempfile.TemporaryDirectory() as folder:
            compare(Corpus(arguments.data, folder, VOCABULARY, specials=FAMILIES[family].specials), family)
    dist.destroy_process_group()

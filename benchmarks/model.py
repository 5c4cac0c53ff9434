"""Encoding, scoring and generation, each beside Hugging Face's, on the same model and text.

Usage: python benchmarks/model.py CORPUS.jsonl.gz
"""

import gzip
import json
import os
import sys
import tempfile
import time

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import numpy as np
import pyarrow as pa
import tokenizers
import torch
import transformers

from pfm_core.inference import generation, scoring
from pfm_core.inference.placement import for_inference
from pfm_core.models.folder import save_model
from pfm_core.models.settings import Shape
from pfm_core.models.transformer import Transformer
from pfm_tokenizers import train_tokenizer


def compare(work, amount, unit, ours, theirs):
    """The best of three turns each, taken alternately."""
    seconds = np.zeros((3, 2))
    for turn, side in np.ndindex(seconds.shape):
        started = time.perf_counter()
        (ours, theirs)[side]()
        seconds[turn, side] = time.perf_counter() - started
    rates = amount / seconds.min(axis=0)
    print(f"| {work} | {unit} | {rates[0]:,.1f} | {rates[1]:,.1f} | {rates[0] / rates[1]:.1f}x |", flush=True)


with gzip.open(sys.argv[1]) as file:
    texts = [json.loads(line)["text"] for line in file]
tokenizer = train_tokenizer(texts[::2], 8192)
native, column = tokenizers.Tokenizer.from_str(tokenizer.definition), pa.array(texts)
megabytes = column.nbytes / 1e6
compare("Encoding", megabytes, "MB/s", lambda: tokenizer.encode_column(column), lambda: native.encode_batch_fast(texts))

torch.manual_seed(0)
model = Transformer(Shape(layers=4, width=256, context=256).architecture("1m", 8192), tokenizer).eval()
with tempfile.TemporaryDirectory() as folder:
    save_model(model, folder)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peer_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

model, prompt = for_inference(model), tokenizer.encode(texts[0])[:32]
assert len(generation.sample(model, [prompt], generation.Sampling(200))[0]) == 200
compare(
    "Greedy generation",
    200,
    "tokens/s",
    lambda: generation.sample(model, [prompt], generation.Sampling(200)),
    lambda: peer.generate(torch.tensor([prompt]), min_new_tokens=200, max_new_tokens=200, do_sample=False),
)

passages = sorted((text[: 50 + 3 * index] for index, text in enumerate(texts[:200])), key=len)


@torch.inference_mode()
def peer_scoring():
    for start in range(0, len(passages), 16):
        batch = peer_tokenizer(passages[start : start + 16], padding=True, return_tensors="pt")
        peer(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100), use_cache=False)


compare("Perplexity", len(passages), "texts/s", lambda: scoring.surprise(model, passages), peer_scoring)

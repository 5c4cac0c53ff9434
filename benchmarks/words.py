"""word2vec beside gensim, on the same words with the same width, window, noise and subsampling, for one pass.
Also the n-gram model beside KenLM.

Usage: python benchmarks/words.py DATA FOLDER
"""

import math
import os
import sys
import time
from pathlib import Path

import gensim
import kenlm
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import pfm_core
import pfm_flows
from pfm_core.inference.scoring import surprise
from pfm_core.models.origin import read_tokenizer
from pfm_flows.engines import server
from pfm_flows.engines.cluster import embedded_ray

data, folder = (Path(each).resolve() for each in sys.argv[1:3])
folder.mkdir(exist_ok=True)
recipe, CORES = folder / "recipe.yaml", len(os.sched_getaffinity(0))
recipe.write_text(yaml.safe_dump({"sources": {"all": str(data / "corpus/*.jsonl.gz")}}))


def report(*cells):
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def quality(vectors):
    """By gensim's own evaluation, for both sides."""
    pairs = [
        vectors.evaluate_word_pairs(data / f"tasks/words/{name}.gz") for name in ("wordsim353.tsv", "simlex999.txt")
    ]
    return vectors.evaluate_word_analogies(data / "tasks/words/questions-words.txt.gz")[0], *(
        each[1][0] for each in pairs
    )


def word2vec():
    """gensim gets its fastest input, a file of words, in lines that are no longer than it reads."""
    family = {"pretrain.model.family": "word2vec"}
    stages = pfm_flows.run(recipe, until="shard", overrides=family)["stages"]
    words, tokens = pa.array(read_tokenizer(stages["tokenizer"]["path"]).tokens), stages["shard"]["stats"]["tokens"]
    with open(text := folder / "words.txt", "w") as file:
        for shard in pq.read_table(f"{stages['shard']['path']}/row_groups.parquet")["shard"].unique():
            for ids in pq.read_table(f"{folder}/workspace/pieces/{shard}", columns=["tokens"])["tokens"]:
                known = words.take((each := ids.values.to_numpy())[each > 0]).to_pylist()
                file.writelines(" ".join(known[at : at + 10_000]) + "\n" for at in range(0, len(known), 10_000))

    for kind, rate in (("skip-gram", 0.025), ("cbow", 0.05)):  # gensim's rates, those of the original program
        started = time.perf_counter()
        settings = {"vector_size": 128, "sample": 1e-4, "min_count": 1, "epochs": 1, "workers": CORES}
        theirs = gensim.models.Word2Vec(corpus_file=str(text), sg=kind == "skip-gram", alpha=rate, **settings)
        report(kind, "gensim", f"{time.perf_counter() - started:.0f} s", *quality(theirs.wv))
        ours = family | {"pretrain.objective": {"kind": kind, "phrases": False}, "pretrain.tokens": tokens}
        stage = pfm_flows.run(recipe, only="pretrain", overrides=ours)["stages"]["pretrain"]
        model, vectors = pfm_core.load(stage["path"]), gensim.models.KeyedVectors(128)
        vectors.add_vectors(model.tokenizer.tokens[4:], model.embedding.weight.detach().numpy()[4:])
        report(kind, "pfm", f"{stage['seconds']:.0f} s", *quality(vectors))


def ngram():
    stages = pfm_flows.run(recipe, overrides={"pretrain.model.family": "ngram"})["stages"]
    model, theirs = pfm_core.load(stages["pretrain"]["path"]), kenlm.Model(f"{stages['pretrain']['path']}/model.arpa")
    texts = pq.read_table(f"{stages['shard']['path']}/held_out.parquet")["text"].to_pylist()
    nats, words = surprise(model, texts)
    scores = [score for text in texts for score, *_ in theirs.full_scores(" ".join(model.tokenizer.words(text)))]
    report("perplexity", "pfm", math.exp(nats.sum() / words), "KenLM", 10 ** -(sum(scores) / len(scores)))


with embedded_ray(), server.connection():
    word2vec()
    ngram()

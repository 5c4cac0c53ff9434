"""How right the data stages are: against datatrove's verdicts, brute-force Jaccard, and gold article text.

Usage: python benchmarks/quality.py DATA WEB.jsonl VERDICTS.json
VERDICTS.json is what `peers.py datatrove:verdicts WEB.jsonl` prints.
"""

import gzip
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

import pfm_flows
from pfm_core.corpus.readers.web import main_text
from pfm_core.pieces import Store
from pfm_flows.workspace import Artifact

data, web, theirs = Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), json.loads(Path(sys.argv[3]).read_text())


def records(path):
    with gzip.open(path) as file:
        return list(map(json.loads, file))


def grams(text, n):
    words = re.findall(r"[^\W_]+", text.lower())
    return list(zip(*(words[start:] for start in range(n)), strict=False))


def verdicts(path, stage, **sections):
    """Each document's verdict, with its survivor's place in the file."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "recipe.yaml").write_text(json.dumps({"sources": {"all": str(path)}, **sections}))
        pieces = Artifact.at(pfm_flows.run(f"{folder}/recipe.yaml", until=stage)["stages"][stage]["path"]).pieces()
        rows = [row for piece in pieces for row in Store(f"{folder}/workspace/pieces").get(piece.verdicts).to_pylist()]
    starts = dict(zip((piece.documents for piece in pieces), np.cumsum([0, *(p.rows for p in pieces)]), strict=False))
    for number, row in enumerate(rows):
        row["survivor"] = starts[row["survivor_piece"]] + row["survivor_row"] if row.get("survivor_piece") else number
    return rows


ours = [row["reason"] for row in verdicts(web, "filter", filter={"preset": "fineweb"})]
differing = Counter(pair for pair in zip(ours, theirs, strict=True) if pair.count(None) == 1)
print(f"fineweb agrees with datatrove on {1 - differing.total() / len(ours):.2%} of {len(ours)} documents")
for (our, their), count in differing.most_common():
    print(f"  {count:4}  pfm: {our or 'kept'}, datatrove: {their or 'kept'}")

reuters = data / "corpus/news_reuters21578.jsonl.gz"
shingles = CountVectorizer(analyzer=lambda record: grams(record["text"], 5), binary=True).fit_transform(
    records(reuters)
)
shared, sizes = (shingles @ shingles.T).tocoo(), np.asarray(shingles.sum(axis=1)).ravel()
one, other, common = (each[shared.row != shared.col] for each in (shared.row, shared.col, shared.data))
jaccard, nearest = common / (sizes[one] + sizes[other] - common), np.zeros(len(sizes))
np.maximum.at(nearest, one, jaccard)
for threshold in (0.8, 0.7, 0.5):
    rows = verdicts(reuters, "dedup", filter={"preset": "none"}, dedup={"threshold": threshold})
    survivor, near = (
        np.array([row["survivor"] for row in rows]),
        np.array([row["reason"] == "near_duplicate" for row in rows]),
    )
    joined = (survivor[one] == survivor[other])[jaccard >= threshold + 0.1]
    wrong = (near & (nearest <= threshold - 0.1)).sum()
    print(f"At {threshold}: joins {joined.mean():.2%} of {len(joined) // 2} pairs 0.1 above; drops {wrong} 0.1 below")

pages = records(data / "web/html_gold/scrapinghub.jsonl.gz")
for extractor in ("resiliparse", "trafilatura"):
    precisions, recalls = [], []
    for page in pages:  # the benchmark's own measure: 4-grams of words, averaged over pages
        found, gold = (Counter(grams(text, 4)) for text in (main_text(page["html"], extractor), page["text"]))
        precisions += [(found & gold).total() / found.total()] if found else []
        recalls += [(found & gold).total() / gold.total()] if gold else []
    precision, recall = np.mean(precisions), np.mean(recalls)
    print(f"{extractor}: F1 {2 * precision * recall / (precision + recall):.3f}")

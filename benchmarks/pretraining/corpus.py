"""The shards and held-out text that every contestant gets, made without Ray."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

from pfm_core.objectives.examples.plain import causal_rows
from pfm_core.pieces import Store
from pfm_core.shards.mixture import Mixture
from pfm_core.shards.writing import token_parquet
from pfm_tokenizers import train_tokenizer


class Corpus:
    """The web pages and Wikipedia of `data`, without exact repeats. Every hundredth document is held out."""

    def __init__(self, data, folder, vocab_size, **kind):
        files = sorted(Path(data, "corpus").glob("w*.jsonl.gz"))
        lines = [line for file in files for line in gzip.decompress(file.read_bytes()).splitlines()]
        texts = list(dict.fromkeys(json.loads(line)["text"] for line in lines))
        self.held_out, train = texts[::100], [text for index, text in enumerate(texts) if index % 100]
        self.folder, self.tokenizer = Path(folder), train_tokenizer(train[::4], vocab_size, **kind)
        self.tokens = tokens = self.tokenizer.encode_column(pa.array(train, pa.large_string()))
        content, groups = token_parquet(pa.table({"id": np.arange(len(train))}), tokens, vocab_size)
        shard = Store(str(folder)).put_bytes("shards", content)
        rows = [
            {"source": "all", "shard": shard, "row_group": number, "documents": documents, "tokens": length}
            for number, (documents, length) in enumerate(groups)
        ]
        pq.write_table(pa.Table.from_pylist(rows), self.folder / "row_groups.parquet")
        self.sizes = {"all": len(tokens.values) + len(train)}

    def mixture(self, context):
        return Mixture(Store(str(self.folder)), f"{self.folder}/row_groups.parquet", {0: {"all": 1}}, context, 0)

    def batches(self, context, batch_size, steps):
        """pfm's sequences, as ids and targets [steps, batch_size, context]."""
        rows = causal_rows(
            self.mixture(context).tokens(range(steps * batch_size)), self.tokenizer.bos_id, self.tokenizer.eos_id
        )
        return [torch.from_numpy(each).long().view(steps, batch_size, context) for each in (rows.ids, rows.targets)]

    @torch.no_grad()
    def loss(self, logits_of, context, device):
        """The mean cross-entropy over whole windows from the first 2,048 tokens of each held-out document."""
        documents = [[self.tokenizer.bos_id, *self.tokenizer.encode(text)[:2048]] for text in self.held_out]
        windows = [ids[at : at + context + 1] for ids in documents for at in range(0, len(ids) - context, context)]
        nats = 0.0
        for batch in torch.tensor(windows, device=device).split(8):
            logits = logits_of(batch[:, :-1]).float().flatten(0, 1)
            nats += F.cross_entropy(logits, batch[:, 1:].flatten(), reduction="sum").item()
        return nats / (len(windows) * context)

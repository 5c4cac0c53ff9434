"""How unlike an n-gram model's corpus a document is, as in CCNet (Wenzek et al., 2020)."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from pfm_core.counting.ngrams import NGrams
from pfm_core.models.origin import read_tokenizer
from pfm_tokenizers import Tokenizer


@functools.lru_cache(1)
def _load(model: str, version: str) -> tuple[NGrams, Tokenizer]:
    return NGrams.load(model), read_tokenizer(model)


def measure(documents: pa.Table, model: str, version: str) -> dict[str, Any]:
    """The unknown token is a likely one. So an unknown word counts as one of as many as the model knows."""
    grams, tokenizer = _load(model, version)
    ids = tokenizer.encode_column(documents["text"].combine_chunks())
    owners = ids.value_parent_indices().to_numpy()[ids.flatten().to_numpy() == tokenizer.unknown_id]
    nats = grams.surprise(ids) + np.bincount(owners, minlength=len(ids)) * np.log(tokenizer.vocab_size)
    return {"perplexity": np.exp(nats / (ids.value_lengths().to_numpy() + 1))}

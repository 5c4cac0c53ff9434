"""The chance that a document is good: by a classifier of the user's examples, or by a fastText model."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse, special

from pfm_core import storage
from pfm_core.corpus.filters.language import predict
from pfm_core.corpus.readers import Options, Text, read_span
from pfm_core.corpus.readers.reader import Span
from pfm_core.corpus.signatures import gram_hashes
from pfm_core.errors import Mistake, suggest
from pfm_core.fields import lookup
from pfm_core.files import File
from pfm_core.pieces import Store

_FEATURE_BITS = 20
_EXAMPLE_CHARACTERS = 50 << 20  # of each class


def _features(texts: pa.Array) -> sparse.csr_array:
    """Hashed words and pairs of words, by the logarithm of their count, in rows of length 1."""
    counts = sparse.csr_array((len(texts), 1 << _FEATURE_BITS))
    for n in (1, 2):
        hashes, rows = gram_hashes(texts, n)
        columns = (hashes >> np.uint64(64 - _FEATURE_BITS)).astype(np.int32)
        counts += sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=counts.shape)
    features = counts.log1p()
    return sparse.diags_array(1 / np.sqrt(np.maximum(features.power(2).sum(axis=1), 1e-9))) @ features


def _examples(files: Sequence[File]) -> list[str]:
    texts = []
    for file in files:
        room = _EXAMPLE_CHARACTERS // len(files)
        for _, record in read_span(Span(file), Options(("text",))):
            if isinstance(text := record.text if isinstance(record, Text) else lookup(record, "text"), str):
                texts.append(text)
                if (room := room - len(text)) < 0:
                    break
    if not texts:
        raise Mistake(f"filter.quality: {files[0].url} holds no documents. Records need a field named `text`.")
    return texts


def train_classifier(store: Store, good: Sequence[File], bad: Sequence[File]) -> str:
    """Store the weights of a logistic regression, the last of which is its bias."""
    from sklearn.linear_model import LogisticRegression

    good_texts, bad_texts = _examples(good), _examples(bad)
    features = _features(pa.array(good_texts + bad_texts, pa.large_string()))
    used = np.unique(features.indices)
    model = LogisticRegression(C=100, class_weight="balanced", max_iter=300)
    model.fit(features[:, used], np.arange(features.shape[0]) < len(good_texts))
    weights = np.zeros((1 << _FEATURE_BITS) + 1, np.float32)
    weights[used], weights[-1] = model.coef_[0], model.intercept_[0]
    return store.put("classifiers", pa.table({"weight": weights}))


@functools.lru_cache(1)
def _fasttext(url: str, version: str) -> Any:
    import fasttext

    folder, _, name = url.rpartition("/")
    with storage.on_disk(folder, name.__eq__) as local:
        try:
            return fasttext.load_model(str(local / name))
        except ValueError:
            raise Mistake(f"filter.quality.model: {url} is not a fastText model.") from None


def measure(
    documents: pa.Table, store: Store, weights: str = "", model: str = "", version: str = "", label: str = ""
) -> dict[str, Any]:
    texts = documents["text"].combine_chunks()
    if weights:
        learnt = store.column(weights, "weight").to_numpy()
        return {"quality": special.expit(_features(texts) @ learnt[:-1] + learnt[-1])}
    loaded, label = _fasttext(model, version), label.removeprefix("__label__")
    if label not in (labels := predict(loaded, "", least_chance=-1)):
        raise Mistake(f"filter.quality.label: the model has no label '{label}'. {suggest(label, labels)}")
    return {"quality": [predict(loaded, text).get(label, 0.0) for text in texts.to_pylist()]}

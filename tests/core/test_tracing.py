"""Steps to documents and back, against the batches that training really gets."""

import numpy as np
import pyarrow as pa
import pytest

from pfm_core.objectives.examples.plain import causal_rows
from pfm_core.pieces import Store
from pfm_core.shards import stream, writing
from pfm_core.shards.mixture import Mixture
from pfm_core.shards.tracing import documents_at, places_of

SEQUENCES = 900


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Each token of a document is that document's number. Row groups and windows are small, and epochs short."""
    monkeypatch.setattr(writing, "ROW_GROUP_TOKENS", 200)
    monkeypatch.setattr(stream, "WINDOW_TOKENS", 1)
    store, random, listing, homes = Store(str(tmp_path)), np.random.default_rng(0), [], {}
    for source in ("a", "a", "b", "c"):
        numbers = range(len(homes) + 1, len(homes) + 41)
        tokens = pa.array([[number] * random.integers(1, 60) for number in numbers])
        content, groups = writing.token_parquet(
            pa.table({"id": list(map(str, numbers)), "normal": numbers}), tokens, 300
        )
        shard = store.put_bytes("shards", content)
        homes |= {number: (shard, row) for row, number in enumerate(numbers)}
        for group, (documents, length) in enumerate(groups):
            listing.append(
                {"source": source, "shard": shard, "row_group": group, "documents": documents, "tokens": length}
            )
    phases = {0: {"a": 1, "b": 2, "c": 0}, 300: {"a": 1, "b": 0, "c": 3}}
    return Mixture(store, store.url(store.put("listings", pa.Table.from_pylist(listing))), phases, 16, 5), homes


def test_a_trace_gives_the_tokens_of_each_sequence(corpus):
    mixture, _ = corpus
    traced = [[] for _ in range(SEQUENCES)]
    for each in documents_at(mixture, range(SEQUENCES)):
        assert set(each["tokens"]) <= {int(each["id"])}
        traced[each["sequence"]] += each["tokens"]
    assert traced == [row[row > 0].tolist() for row in causal_rows(mixture.tokens(range(SEQUENCES)), 0, 0).ids]


def test_a_document_is_found_wherever_it_is_read_or_predicted(corpus):
    mixture, homes = corpus
    rows = causal_rows(mixture.tokens(range(SEQUENCES)), 0, 0)
    for number, (shard, row) in list(homes.items())[::3]:
        expected = np.flatnonzero(((rows.ids == number) | (rows.targets == number)).any(axis=1))
        assert places_of(mixture, {shard: [row]}, SEQUENCES).tolist() == expected.tolist()
    late = {homes[160][0]: list(range(40))}
    assert (len(places_of(mixture, late, 300)), places_of(mixture, late, 303).min()) == (0, pytest.approx(301, abs=1))

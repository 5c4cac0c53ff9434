from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from pfm_core.pieces import Store
from pfm_core.shards import stream, writing
from pfm_core.shards.mixture import Mixture
from pfm_core.shards.packing import IGNORE
from samples import curated, stories

CONTEXT, BOS, EOS = 16, 1000, 1001
SOURCES = {"large": stories(150, seed=1), "small": stories(40, seed=2)}


@pytest.fixture
def mixture(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(writing, "ROW_GROUP_TOKENS", 500)
    monkeypatch.setattr(stream, "WINDOW", 4)
    store, groups = Store(str(tmp_path)), []
    for source, texts in SOURCES.items():
        [piece] = curated(store, tmp_path, [texts])
        receipt = writing.write_shard(store, piece, tokenizer)
        for number, (documents, tokens) in enumerate(receipt["row_groups"]):
            place = {"source": source, "shard": receipt["shard"], "row_group": number}
            groups.append(place | {"documents": documents, "tokens": tokens})
    return lambda weights, seed=0: Mixture(store, pa.Table.from_pylist(groups), weights, CONTEXT, (BOS, EOS), seed)


def test_each_epoch_predicts_every_token_once_from_the_one_before(mixture, tokenizer):
    expected = Counter()
    for ids in map(tokenizer.encode, SOURCES["large"]):
        expected.update(zip([BOS, *ids], [*ids, EOS], strict=True))
    one = mixture({"large": 1})
    size = one.streams[0].epoch_size
    epochs = [one.rows(range(epoch * size, (epoch + 1) * size)) for epoch in range(2)]
    assert not np.array_equal(epochs[0].ids, epochs[1].ids)
    for rows in epochs:
        real = rows.targets != IGNORE
        assert Counter(zip(rows.ids[real].tolist(), rows.targets[real].tolist(), strict=True)) == expected
        assert np.array_equal(rows.starts[real], rows.ids[real] == BOS)
        assert real.mean() > 0.99


def test_a_sequence_depends_only_on_the_seed_and_its_place(mixture):
    weights = {"large": 1, "small": 2}
    in_order = mixture(weights).rows(range(2000)).ids
    places = [1999, 3, 1200, 4]
    assert np.array_equal(mixture(weights).rows(places).ids, in_order[places])
    assert not np.array_equal(mixture(weights, seed=1).rows(places).ids, in_order[places])
    assert mixture(weights).rows([10**12]).ids.shape == (1, CONTEXT)


def test_a_source_is_drawn_by_size_times_weight_and_in_order(mixture):
    mixed = mixture({"large": 1, "small": 2.5})
    large, small = mixed.streams
    drawn = [index for source, index in map(mixed.locate, range(1000)) if source is small]
    assert drawn == list(range(len(drawn)))
    assert len(drawn) == pytest.approx(1000 * 2.5 * small.tokens / (2.5 * small.tokens + large.tokens), abs=3)

from collections import Counter
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest

from pfm_core.objectives.examples.plain import causal_rows
from pfm_core.pieces import Store
from pfm_core.shards import stream, writing
from pfm_core.shards.mixture import Mixture
from pfm_core.shards.packing import IGNORE
from samples import curated, stories

CONTEXT, BOS, EOS = 16, 1000, 1001
SOURCES = {"large": stories(600, seed=1), "small": stories(40, seed=2)}


@pytest.fixture
def mixture(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(writing, "ROW_GROUP_TOKENS", 500)
    monkeypatch.setattr(stream, "WINDOW_TOKENS", 4000)
    monkeypatch.setattr(stream, "LANES", 4)
    store, groups = Store(str(tmp_path)), []
    for source, texts in SOURCES.items():
        [piece] = curated(store, tmp_path, [texts])
        receipt = writing.write_shard(store, piece, tokenizer)
        for number, (documents, tokens) in enumerate(receipt["row_groups"]):
            place = {"source": source, "shard": receipt["shard"], "row_group": number}
            groups.append(place | {"documents": documents, "tokens": tokens})
    listed = store.url(store.put("row_groups", pa.Table.from_pylist(groups)))

    def make(weights, seed=0, later=()):
        return Mixture(store, listed, {0: weights, **dict(later)}, CONTEXT, seed)

    return make


def located(mixed, count):
    """The source of each of the first places, and its number in that source."""
    found = {}
    for source, chosen, indices in mixed.locate(range(count)):
        found |= {place: (source.source, index) for place, index in zip(chosen, indices, strict=True)}
    return [found[place] for place in range(count)]


def test_each_epoch_predicts_every_token_once_from_the_one_before(mixture, tokenizer):
    expected = Counter()
    for ids in map(tokenizer.encode, SOURCES["large"]):
        expected.update(zip([BOS, *ids], [*ids, EOS], strict=True))
    one = mixture({"large": 1, "small": 0})
    size = one.streams[0].epoch_size
    epochs = [causal_rows(one.tokens(range(epoch * size, (epoch + 1) * size)), BOS, EOS) for epoch in range(2)]
    assert not np.array_equal(epochs[0].ids, epochs[1].ids)
    for rows in epochs:
        real = rows.targets != IGNORE
        assert Counter(zip(rows.ids[real].tolist(), rows.targets[real].tolist(), strict=True)) == expected
        assert np.array_equal(rows.starts[real], rows.ids[real] == BOS)
        assert real.mean() > 0.99


def test_a_sequence_depends_only_on_the_seed_and_its_place(mixture):
    weights = {"large": 1, "small": 2}
    in_order = mixture(weights).tokens(range(2000))
    places = [1999, 3, 1200, 4]
    assert np.array_equal(mixture(weights).tokens(places), in_order[places])
    assert not np.array_equal(mixture(weights, seed=1).tokens(places), in_order[places])
    assert mixture(weights).tokens([10**12]).shape == (1, CONTEXT + 1)


def test_a_source_is_drawn_by_size_times_weight_and_in_order(mixture):
    mixed = mixture({"large": 1, "small": 2.5})
    large, small = mixed.streams
    drawn = [index for source, index in located(mixed, 1000) if source == "small"]
    assert drawn == list(range(len(drawn)))
    assert len(drawn) == pytest.approx(1000 * 2.5 * small.tokens / (2.5 * small.tokens + large.tokens), abs=3)


def test_a_phase_changes_the_shares_and_each_source_goes_on_where_it_was(mixture):
    even = {"large": 1, "small": 1}
    mixed = mixture(even, later={300: {"large": 0, "small": 1}, 400: {"large": 1, "small": 30}})
    found = located(mixed, 1000)
    assert found[:300] == located(mixture(even), 300)
    assert {source for source, _ in found[300:400]} == {"small"}
    large, small = mixed.streams
    share = 30 * small.tokens / (30 * small.tokens + large.tokens)
    assert sum(source == "small" for source, _ in found[400:]) == pytest.approx(600 * share, abs=2)
    for name in SOURCES:
        drawn = [index for source, index in found if source == name]
        assert drawn == list(range(len(drawn)))


def test_a_rank_reads_only_the_row_groups_of_its_lanes(mixture):
    def row_groups_read(share):
        mixed = mixture({"large": 1, "small": 0})
        with mock.patch.object(stream.Stream, "_read", autospec=True, side_effect=stream.Stream._read) as read:
            for first in range(0, mixed.streams[0].epoch_size - 16, 16):
                places = mixed.by_lane(range(first, first + 16))
                assert sorted(places) == list(range(first, first + 16))
                mixed.tokens(places[share])
        return read.call_count

    assert row_groups_read(slice(4, 8)) < 0.4 * row_groups_read(slice(None))

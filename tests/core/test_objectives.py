"""Each objective's examples against its paper, on real text; and that no target can be read from the input."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from core import families
from pfm_core.models.families import FAMILIES
from pfm_core.objectives.pretraining import Pretraining
from pfm_core.objectives.series import Texts
from pfm_core.shards.packing import IGNORE

PLACES = range(400)
EVERY = [
    (name, kind) for name in ("bert", "electra", "xlnet", "t5", "elmo", "gpt1") for kind in FAMILIES[name].objectives
]


@pytest.fixture(scope="module")
def real(real_data):
    file = str(real_data / "corpus/web_news_allsides-0.jsonl.gz")
    return lambda name, **objective: families.series_of(name, file, 2000, context=256, objective=objective)


def documents(rows, column=None):
    """The ids, or another column, of each document that is no padding."""
    cuts = np.flatnonzero(rows.positions() == 0)[1:]
    both = zip(
        *(np.split(each.ravel(), cuts) for each in (rows.ids if column is None else column, rows.targets)), strict=True
    )
    return [values.tolist() for values, targets in both if len(values) > 1 or targets[0] != IGNORE]


def text_of(series, places=PLACES):
    passages = series.passages(places)
    return [each.tolist() for each in np.split(passages.ids, passages.starts[1:])]


def plain(series, ids):
    specials = set(series.tokenizer.specials.values()) - {series.tokenizer.unknown_id}
    return [token for token in ids if token not in specials]


def restored(rows):
    return np.where(rows.targets == IGNORE, rows.ids, rows.targets)


def runs(flags):
    return [len(list(run)) for flag, run in itertools.groupby(flags) if flag]


def target_rate(series, rows):
    return (rows.targets != IGNORE).sum() / len(series.passages(PLACES).ids)


@pytest.mark.parametrize(
    ("name", "rate"), [("bert", 0.15), ("roberta", 0.15), ("albert", 0.15), ("spanbert", 0.15), ("modernbert", 0.3)]
)
@pytest.mark.slow
def test_masking_has_the_rate_and_is_80_10_10(real, name, rate):
    rows = (series := real(name)).rows(PLACES)
    ids, targets = rows.ids[rows.targets != IGNORE], rows.targets[rows.targets != IGNORE]
    masks, kept = ids == series.tokenizer.mask_id, ids == targets
    assert target_rate(series, rows) == pytest.approx(rate, rel=0.03)
    assert (masks.mean(), kept.mean()) == pytest.approx((0.8, 0.1), abs=0.025)
    assert plain(series, [*targets, *ids[~masks]]) == [*targets, *ids[~masks]]
    assert (ids[~masks & ~kept]).mean() == pytest.approx(series.tokenizer.vocab_size / 2, rel=0.1)
    assert rows.starts.mean() < 0.02  # padding and beginnings


@pytest.mark.parametrize("name", ["bert", "roberta", "albert"])
@pytest.mark.slow
def test_whole_words_are_masked_together(real, name):
    rows = (series := real(name, kind="mlm", whole_word=True)).rows(PLACES)
    spelt = [series.tokenizer.spellings[token] for token in restored(rows).ravel()]
    inside = np.array([left[-1:].isalpha() and right[:1].isalpha() for left, right in itertools.pairwise(spelt)])
    is_target = (rows.targets != IGNORE).ravel()
    assert inside.mean() > 0.15
    assert (is_target[1:] == is_target[:-1])[inside].all()
    assert target_rate(series, rows) == pytest.approx(0.15, rel=0.03)


@pytest.mark.parametrize(("name", "chances"), [("spanbert", 0.8 ** np.arange(10)), ("albert", 1 / np.arange(1, 4))])
@pytest.mark.slow
def test_spans_have_the_papers_lengths_in_words(real, name, chances):
    """At a low rate, so that few spans touch."""
    series, places = real(name, kind="mlm", rate=0.02), range(1600)
    rows = series.rows(places)
    is_target = np.array([each for text in documents(rows, rows.targets) for each in text[1:-1]]) != IGNORE
    lengths = np.bincount(runs(is_target[series.lexicon.word_starts(series.passages(places))]), minlength=11)[1:]
    assert lengths[: len(chances)] / lengths.sum() == pytest.approx(chances / chances.sum(), abs=0.03)


@pytest.mark.slow
def test_masks_are_drawn_anew_in_each_epoch(real):
    series = real("roberta")
    tokens = series.sequences.tokens([0])
    series.sequences.tokens = lambda places: tokens
    first, second = (series.rows([place]).targets != IGNORE for place in (0, 5000))
    assert (first & second).sum() < 0.5 * first.sum()


@pytest.mark.parametrize("name", ["bert", "albert"])
@pytest.mark.slow
def test_pairs_are_balanced_and_only_their_text_tells_the_label(real, name):
    series, places, found = real(name), range(1600), {0: [], 1: []}
    rows, whole = (
        series.rows(places),
        {tuple(text[at : at + 4]) for text in text_of(series, places) for at in range(len(text))},
    )
    columns = (documents(rows, column) for column in (restored(rows), rows.extras["segments"], rows.extras["sentence"]))
    for ids, segments, (label, *_) in zip(*columns, strict=True):
        if label != IGNORE:
            first, second = ids[1 : segments.index(1) - 1], ids[segments.index(1) : -1]
            assert (ids[0], ids[len(first) + 1], ids[-1]) == tuple(each.id for each in series.tokenizer.frames[1])
            if min(len(first), len(second)) >= 2:
                goes_on = tuple(first[-2:] + second[:2]) in whole
                ends = [bool(set(series.tokenizer.decode(text[-2:])) & set(".?!\n")) for text in (first, second)]
                found[label].append((goes_on, *ends, len(first), len(second)))
    true, false = (np.mean(found[label], axis=0) for label in (0, 1))
    assert len(found[1]) / len(found[0]) == pytest.approx(1, abs=0.15)
    assert (true[0], false[0]) == pytest.approx((1, 0), abs=0.12)
    assert min(true[1], false[1]) > 0.9  # cut between sentences
    assert true[2] == pytest.approx(false[2], abs=0.06)
    assert true[3:] == pytest.approx(false[3:], rel=0.12)


@pytest.mark.parametrize(("name", "kind"), [pair for pair in EVERY if pair[0] in ("bert", "electra", "xlnet")])
@pytest.mark.parametrize("context", [6, 48])
def test_no_token_is_lost_and_no_text_is_too_long(name, kind, context):
    rows = (series := families.series_of(name, context=context, objective=kind)).rows(PLACES)
    texts = documents(rows, restored(rows))
    assert Counter(plain(series, itertools.chain(*texts))) == Counter(itertools.chain(*text_of(series)))
    assert max(map(len, texts)) == context


@pytest.mark.parametrize(("name", "kind"), EVERY)
def test_an_example_is_the_same_in_any_batch_but_not_under_any_seed(name, kind):
    def examples(places, seed=0):
        rows = families.series_of(name, seed=seed, objective=kind).rows(places)
        return [(documents(each), documents(each, each.targets)) for each in (rows, rows.source or rows)]

    together, apart = examples([8, 3, 2, 9]), [examples([place]) for place in (8, 3, 2, 9)]
    assert together == [tuple(sum((each[side][column] for each in apart), []) for column in (0, 1)) for side in (0, 1)]  # noqa: RUF017
    assert (examples([8, 3, 2, 9], seed=1) != together) == (kind not in ("causal", "two-way"))
    assert examples([]) == examples([10**6]) or kind == "causal"


@pytest.mark.slow
def test_span_corruption_has_t5s_rates_and_loses_nothing(real):
    rows, spans = (series := real("t5")).rows(PLACES), []
    sentinels = series.tokenizer.sentinels
    for source, target, text in zip(documents(rows.source), documents(rows), text_of(series), strict=True):
        cuts = [at for at, token in enumerate(target) if token in sentinels]
        gaps = {target[at]: target[at + 1 : stop] for at, stop in zip(cuts, [*cuts[1:], -1], strict=False)}
        assert list(gaps) == [token for token in source if token in sentinels] == sentinels[: len(gaps)]
        assert [token for each in source[:-1] for token in gaps.get(each, [each])] == text
        assert source[-1] == target[-1] == series.tokenizer.eos_id
        assert all(gaps.values())
        spans += map(len, gaps.values())
    assert sum(spans) / len(series.passages(PLACES).ids) == pytest.approx(0.15, rel=0.02)
    assert np.mean(spans) == pytest.approx(3, rel=0.04)
    assert np.mean(np.array(spans) == 1) == pytest.approx(1 / 3, abs=0.03)  # as cuts at random places give


@pytest.mark.slow
def test_infilling_has_poisson_spans_with_one_mask_each(real):
    series = real("bart", noise="infilling")
    assert len(plain(series, itertools.chain(*documents(series.rows(PLACES).source)))) / len(
        series.passages(PLACES).ids
    ) == pytest.approx(0.7, rel=0.01)

    # With every token its own id, the gap at each mask can be read off.
    series = real("bart", noise="infilling", rate=0.03)
    series.sequences.tokens = lambda places: np.tile(np.arange(100, 355), (len(places), 1))
    ids = series.rows(range(2000)).source.ids.ravel()
    at = np.flatnonzero(ids == series.tokenizer.mask_id)
    gaps = (ids[at + 1] - ids[at - 1] - 1)[(ids[at + 1] >= 100) & (ids[at - 1] >= 100)]
    poisson = np.exp(-3) * 3.0 ** np.arange(6) / [1, 1, 2, 6, 24, 120]
    assert np.bincount(gaps)[:6] / len(gaps) == pytest.approx(poisson, abs=0.025)


@pytest.mark.slow
def test_deletion_rotation_and_permutation(real):
    def damaged(noise):
        rows = (series := real("bart", noise=noise)).rows(PLACES)
        assert [ids[1:-1] for ids in documents(rows)] == text_of(series)
        assert documents(rows, rows.targets) == documents(rows)
        return [(source[1:-1], text) for source, text in zip(documents(rows.source), text_of(series), strict=True)]

    shortened = damaged("deletion")
    assert sum(len(source) for source, _ in shortened) / sum(len(text) for _, text in shortened) == pytest.approx(
        0.7, rel=0.01
    )
    assert all(all(token in rest for token in source) for source, text in shortened for rest in [iter(text)])

    turns = [
        next(n for n in range(len(text)) if text[n:] + text[:n] == source) / len(text)
        for source, text in damaged("rotation")
    ]
    assert np.mean(turns) == pytest.approx(0.5, abs=0.05)

    decode, shuffled = real("bart").tokenizer.decode, damaged("permutation")
    assert all(sorted(source) == sorted(text) for source, text in shuffled)
    assert np.mean([source != text for source, text in shuffled]) > 0.85
    new = [
        left
        for source, text in shuffled
        for left, right in set(itertools.pairwise(source)) - set(itertools.pairwise(text))
        if left != text[-1]
    ]
    assert (
        np.mean([bool(set(decode([token])) & set(".?!\n")) for token in new]) > 0.95
    )  # only sentences' ends meet others


@pytest.mark.slow
def test_xlnet_predicts_one_token_in_six_in_short_spans_and_random_order(real):
    rows = (series := real("xlnet")).rows(PLACES)
    order, is_target = rows.extras["order"], rows.targets != IGNORE
    assert target_rate(series, rows) == pytest.approx(1 / 6, rel=0.03)
    assert np.array_equal(order > 0, is_target)
    assert np.mean(runs(is_target.ravel())) == pytest.approx(3 / (1 - 1 / 6), rel=0.05)  # 1 to 5, and some touch
    assert (np.diff(order[is_target]) > 0).mean() == pytest.approx(0.5, abs=0.02)


def objective_of(name, **more):
    return Pretraining.of(
        families.randomised(families.blueprint_of(name, **more)).build(), families.series_of(name, **more)
    )


def test_electra_samples_from_its_generator_and_a_right_guess_is_no_replacement():
    rows = (objective := objective_of("electra")).prepare(range(200))
    is_target, chances = rows.targets != IGNORE, torch.zeros(448)
    assert (rows.ids[is_target] == objective.model.tokenizer.mask_id).mean() == pytest.approx(0.85, abs=0.03)
    assert objective.generator.embedding.weight is objective.model.embedding.weight is objective.generator.head.weight
    chances[[20, 30]] = torch.tensor([0.25, 0.75])
    ids = objective.filled(rows, chances.log().expand(is_target.sum(), -1)).numpy()
    assert (ids[is_target] == 30).mean() == pytest.approx(0.75, abs=0.04)
    assert np.array_equal(ids[~is_target], rows.ids[~is_target])

    # A model that finds nothing pays for each replacement, and for nothing else.
    objective.model.head.weight.data.zero_(), objective.model.head.bias.data.fill_(-30)
    guesses = np.where(is_target & (np.arange(ids.shape[1]) % 2 == 0), 4, np.where(is_target, rows.targets, rows.ids))
    objective.filled = lambda batch, logits: torch.tensor(guesses).long()
    assert objective(rows)["detection"].item() == pytest.approx(50 * 30 * (guesses[is_target] == 4).sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "kind"), [*EVERY, ("transformer-xl", "causal"), ("nnlm", "causal"), ("bart", "denoise")]
)
@torch.no_grad()
def test_no_target_reaches_its_own_prediction(name, kind):
    """Change one token of the text. What the head gets for it must stay, unless the paper shows the token."""
    objective, seen = objective_of(name, objective=kind), []
    head = objective.generator.head if kind == "rtd" else objective.model.head
    head.register_forward_pre_hook(lambda module, arguments: seen.append(arguments[0]))
    series = objective.series
    tokens = Texts([" ".join(families.texts_in()[:9])], series.tokenizer, series.sequences.context).tokens([1, 2])
    new = np.setdiff1d(series.lexicon.ordinary, tokens)[0]
    tables = [table for table in vars(series.lexicon).values() if table.dtype == bool]

    def read(tokens):
        seen.clear()
        series.sequences.tokens = lambda places: tokens[places]
        objective(rows := series.rows([0, 1]))
        columns = [rows.targets, rows.extras.get("previous", rows.targets)]
        return rows, [(inputs, column[column != IGNORE]) for inputs, column in zip(seen, columns, strict=False)]

    (rows, before), checked = read(tokens), 0
    for place in range(0, tokens.size, 2):
        for table in tables:  # so that the change moves no word or sentence
            table[new] = table[tokens.flat[place]]
        changed_rows, after = read(np.where(np.arange(tokens.size).reshape(2, -1) == place, new, tokens))
        shown = (changed_rows.source or changed_rows).ids != (rows.source or rows).ids
        if shown.any() and kind not in ("causal", "two-way", "permutation"):
            continue
        for (inputs, targets), (changed_inputs, changed_targets) in zip(before, after, strict=True):
            at = targets != changed_targets
            torch.testing.assert_close(changed_inputs[at], inputs[at], atol=1e-5, rtol=0)
            checked += at.sum()
    assert checked

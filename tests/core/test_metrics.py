"""Scores, intervals and paired tests, against the libraries that define them."""

import random
from dataclasses import replace

import numpy as np
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn

from pfm_core.models.settings import Shape
from pfm_core.tasks import metrics
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.settings import Asking
from pfm_core.tasks.task import task_of
from samples import stories


def scores(task, found, labels=(), multi_label=False, **columns):
    own = replace(Shape().sketch(), labels=tuple(labels), multi_label=multi_label)
    examples, predictions = Examples("file", list(range(len(found))), columns), [{"prediction": each} for each in found]
    return {name: each.value for name, each in task_of(Asking(task=task)).measure(own, examples, predictions).items()}


@pytest.mark.parametrize("labels", ["ab", "abc"])
def test_classification(labels):
    truth, found = (random.Random(seed).choices(labels, k=90) for seed in (0, 1))
    f1 = sklearn.f1_score(truth, found, **{"pos_label": "b"} if labels == "ab" else {"average": "macro"})
    expected = {
        "accuracy": sklearn.accuracy_score(truth, found),
        "f1": f1,
        "mcc": sklearn.matthews_corrcoef(truth, found),
    }
    assert scores("classify", found, labels, label=truth) == pytest.approx(expected)


def test_several_labels():
    flags = np.random.default_rng(0).random((2, 50, 3)) < 0.4
    truth, found = ([[label for label, on in zip("abc", row, strict=True) if on] for row in each] for each in flags)
    expected = {"micro_f1": sklearn.f1_score(*flags, average="micro"), "f1": sklearn.f1_score(*flags, average="macro")}
    assert scores("classify", found, "abc", True, label=truth) == pytest.approx(
        expected | {"accuracy": sklearn.accuracy_score(*flags)}
    )


def test_entities():
    tags, rng = ["O", "B-X", "I-X", "B-Y", "I-Y"], random.Random(0)
    truth, found = ([rng.choices(tags, k=3 + n % 5) for n in range(80)] for _ in range(2))
    expected = {
        name: getattr(seqeval, f"{name}_score")(truth, found) for name in ("f1", "precision", "recall", "accuracy")
    }
    assert scores("tag", found, tags, tags=truth) == pytest.approx(expected)


def test_answers():
    pairs = [
        ("The Otter!", ["an otter"]),
        ("otter mill", ["mill", "a warm otter mill"]),
        ("", []),
        ("x", []),
        ("", ["x"]),
    ]
    expected = {"f1": (1 + 0.8 + 1 + 0 + 0) / 5, "exact_match": 2 / 5}
    answers = [[(text, None) for text in truths] for _, truths in pairs]
    assert scores("answer-span", [found for found, _ in pairs], answer=answers) == pytest.approx(expected)


def test_rouge_and_bleu():
    found, *references = (stories(20, seed) for seed in range(3))
    targets = list(zip(*references, strict=True))
    ours = scores("seq2seq", found, target=targets)
    assert ours["bleu"] == pytest.approx(sacrebleu.corpus_bleu(found, references).score / 100)
    for kind in ("rouge1", "rouge2", "rougeL"):
        theirs = map(RougeScorer([kind]).score_multi, targets, found)
        assert ours[kind] == pytest.approx(np.mean([each[kind].fmeasure for each in theirs]))
    for text in ("Выдра прячет скрипку у мельницы", "水獭藏起小提琴"):
        assert set(scores("seq2seq", [text], target=[[text]]).values()) == {1}


def test_intervals_equal_scipys():
    hits = np.arange(40) < 37
    assert metrics.mean(hits).interval() == pytest.approx(list(stats.binomtest(37, 40).proportion_ci(method="wilson")))
    values = np.random.default_rng(0).exponential(size=400)
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert metrics.mean(values).interval() == pytest.approx(list(expected), abs=0.02)


def test_paired_tests_see_a_small_steady_lead():
    rng = np.random.default_rng(0)
    theirs = rng.normal(size=300)
    ours = theirs + rng.normal(0.012, 0.1, size=300)
    found = metrics.paired(metrics.mean(ours), metrics.mean(theirs))
    assert np.log(found["p"]) == pytest.approx(np.log(stats.ttest_rel(ours, theirs).pvalue), rel=0.25)
    assert found["interval"][1] - found["interval"][0] < 0.03
    hits = np.arange(100) < 60
    assert metrics.paired(metrics.mean(hits), metrics.mean(np.arange(100) < 54))["p"] == pytest.approx(2 / 2**6)
    assert metrics.paired(metrics.mean(hits), metrics.mean(hits)) == {"difference": 0, "interval": [0, 0], "p": 1}


@pytest.mark.parametrize(
    ("answer", "replies", "expected"),
    [
        ("2 + 2 = 4\n#### 1,200", ["So 3 - 2 = 1200.0", "#### $1,200 in 3 days", "It is 7"], ("1200", 1)),
        ("-3", ["5-3", "The answer is -3.", "x = -3"], ("-3", 1)),
        ("The Seine", [" the seine.\nQuestion: more", "Rhine", "Rhine"], ("rhine", 0)),
        ("3/4", ["34", "34", "3/4"], ("34", 0)),
        ("A", ["The answer is (A).", "", ""], ("a", 1)),
    ],
)
def test_the_commonest_extracted_answer_counts(monkeypatch, answer, replies, expected):
    from core.families import blueprint_of
    from pfm_core.inference import generation

    model, task = blueprint_of("qwen3").model, task_of(Asking(task="generate", samples=3))
    monkeypatch.setattr(generation, "sample", lambda *arguments: list(map(model.tokenizer.encode, replies)))
    examples = Examples("file", [1], {"prompt": ["Q:"], "answer": [[answer]]})
    found = task.predict(model, examples, None)
    assert (found[0]["prediction"], task.measure(model.architecture, examples, found)["accuracy"].value) == expected


def test_no_example_is_among_its_own_shots():
    columns = {"prompt": [f"q{n}" for n in range(6)], "answer": [[f"a{n}"] for n in range(6)], "reasoning": ["So."] * 6}
    posed = task_of(Asking(task="generate", shots=3)).posed(Examples("file", list(range(6)), columns))
    for prompt, shots in zip(posed["prompt"], posed["shots"], strict=True):
        assert prompt not in shots
        assert shots.count(" So. The answer is a") == 3
    assert len(set(posed["shots"])) == 4

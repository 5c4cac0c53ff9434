"""Models with a task's head, in the classes and pipelines of `transformers`."""

import pytest
import torch
import transformers

import pfm_core
from core.families import IN_TRANSFORMERS, assert_same_logits, blueprint_of, exported, randomised
from pfm_core.errors import Mistake
from pfm_core.inference.scoring import quietly
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.families import FAMILIES
from pfm_core.models.folder import save_model
from pfm_core.tasks.adaptation import templated
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.settings import TaskFile
from pfm_core.tasks.task import column, task_of
from pfm_core.training.settings import Finetune
from samples import stories

TEXTS = [(story * 9)[: 3 * length] for length, story in enumerate(stories(8), 1)] + [stories(1)[0] * 9]


def with_head(name, output, labels=("a", "b", "c"), **more):
    start = blueprint_of(name).model
    tokenizer = templated(start.architecture, start.tokenizer, None, Finetune(task="classify", train="."))
    return randomised(Blueprint.new(start.architecture.for_output(output, labels, **more), tokenizer, 0)).build()


def examples(**columns):
    return Examples("file", list(range(1, 1 + len(next(iter(columns.values()))))), columns)


def predicted(model, task, **columns):
    return task_of(TaskFile(task=task)).predict(model, examples(**columns), quietly)


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_a_classifier_gives_the_pipelines_labels_for_texts_and_pairs(name, tmp_path):
    exported(with_head(name, "labels", task="classify"), tmp_path)
    pipeline, model = transformers.pipeline("text-classification", str(tmp_path)), pfm_core.load(tmp_path)
    pairs = [{"text": one, "text_pair": other} for one, other in zip(TEXTS, TEXTS[::-1], strict=True)]
    for given, columns in ((TEXTS, {"text": TEXTS}), (pairs, {"text": TEXTS, "text_pair": TEXTS[::-1]})):
        theirs, ours = pipeline(given, batch_size=8, truncation=True), predicted(model, "classify", **columns)
        assert column(ours) == column(theirs, "label")
        assert column(ours, "confidence") == pytest.approx(column(theirs, "score"), abs=1e-4)
        assert column(ours, "truncated")[-2:] == [False, True]


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
@pytest.mark.parametrize("output", ["tags", "spans"])
def test_taggers_and_span_models_load_in_transformers_and_back(name, output, tmp_path):
    model = with_head(name, output, ("a", "b"), task="tag")
    save_model(model, str(tmp_path))
    loaded, ids = pfm_core.load(tmp_path), torch.tensor(model.inputs(TEXTS[-1:]))
    assert loaded.architecture == model.architecture
    torch.testing.assert_close(loaded(ids), model(ids), atol=1e-5, rtol=0)
    if FAMILIES[model.architecture.family].classes[output]:
        assert_same_logits(model, exported(model, tmp_path), ids)


def test_several_labels_and_numbers_equal_the_pipelines(tmp_path):
    exported(model := with_head("bert", "labels", multi_label=True), tmp_path)
    theirs = transformers.pipeline("text-classification", str(tmp_path), top_k=None)(TEXTS[:-1])
    expected = [sorted(each["label"] for each in scores if each["score"] > 0.5) for scores in theirs]
    assert column(predicted(pfm_core.load(tmp_path), "classify", text=TEXTS[:-1])) == expected
    exported(model := with_head("qwen3", "labels", ("score",)), tmp_path)
    theirs = transformers.pipeline("text-classification", str(tmp_path))(TEXTS[:-1])
    assert column(predicted(model, "regress", text=TEXTS[:-1])) == pytest.approx(column(theirs, "score"), abs=1e-4)


@pytest.mark.parametrize("name", ["bert", "roberta", "gpt2", "qwen3"])
def test_a_words_tag_is_the_pipelines_for_its_first_token(name, tmp_path):
    exported(model := with_head(name, "tags"), tmp_path)
    words = ["The", "gloomiest", "otters", "hide", "7", "violins"]
    tokens = transformers.pipeline("token-classification", str(tmp_path))(text := " ".join(words))
    firsts = [
        next(each["entity"] for each in tokens if each["end"] > text.index(word) - bool(text.index(word)))
        for word in words
    ]
    assert column(predicted(model, "tag", tokens=[words])) == [firsts]
    long, odd = predicted(model, "tag", tokens=[words * 30, ["\u200b", "a", "", "b"]])
    assert (len(long["prediction"]), len(odd["prediction"])) == (180, 4)


def test_both_orders_give_one_answer():
    model = with_head("gpt2", "labels", ("score",), both_orders=True)
    one, other = column(predicted(model, "regress", text=TEXTS[1:3], text_pair=TEXTS[2:0:-1]))
    assert one == pytest.approx(other, abs=1e-5)


def test_an_answer_beyond_the_first_window_is_taught_where_it_stands():
    model, task = with_head("bert", "spans", ("start", "end")), task_of(TaskFile(task="answer-span"))
    context = f"A comet wakes. {stories(1)[0] * 3} The warm comet hides a violin."
    given = examples(context=[context] * 2, question=["What hides a violin?"] * 2, answer=[[("comet", None)], []])
    found, empty = task.solved(model, given)
    spans = [
        each.ids[start : end + 1]
        for each, start, end in zip(found.readings, found.answers[::2], found.answers[1::2], strict=True)
        if start
    ]
    assert found.answers[:2] == [0, 0]
    assert {model.decode(span).strip() for span in spans} == {"comet"}
    assert not any(empty.answers)
    with pytest.raises(Mistake, match="file:1: the answer 'zebra' is not in its context"):
        task.solved(model, given.having(answer=[[("zebra", 3)], []]))


def test_a_label_typed_in_two_ways_is_one():
    task, given = task_of(TaskFile(task="classify")), examples(label=["good", "Good", "good", "a", "A"])
    own = task.adapt(blueprint_of("bert").model.architecture, given)
    assert (own.labels, task.answers(own, given)) == (("A", "a", "good"), ["good"] * 3 + ["a", "A"])


def test_only_others_models_take_numbers_for_their_labels():
    task, own = task_of(TaskFile(task="classify")), with_head("bert", "labels", ("NO", "YES")).architecture
    assert (
        task.answers(own, examples(label=["1", "0"]))
        == task.answers(own, examples(label=["yes", "NO"]))
        == ["YES", "NO"]
    )
    for model, labels in (
        (own, ["1", "2"]),
        (own, ["YES", "0"]),
        (own.for_output("labels", own.labels, task="classify"), ["0"] * 2),
    ):
        with pytest.raises(Mistake, match=f"not trained on the label '{labels[1]}'"):
            task.answers(model, examples(label=labels))

"""Each task and method on the trainer: that it learns, in any layout of ranks, and what it exports."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers

import pfm_core
from core import families, finetunes
from core.groups import cut_off, launch, losses, stats
from pfm_core.inference.scoring import quietly
from pfm_core.models.blueprint import Blueprint
from pfm_core.objectives.supervised import Supervised
from pfm_core.tasks.adaptation import adapted, templated, trainable
from pfm_core.tasks.evaluation import evaluate
from pfm_core.tasks.examples import read_examples
from pfm_core.tasks.settings import Evaluate
from pfm_core.training.settings import Finetune
from samples import read_jsonl

KINDS = ["classify", "pair", "multi", "regress", "choice", "tag", "answer-span", "seq2seq"]
LEARNING = {"epochs": 8, "batch_size": 16, "learning_rate": 0.004, "checkpoint_every": 1000}
LEARNERS = {
    **{f"gpt2-{kind}": {"start": "gpt2", "task": kind} for kind in KINDS},
    **{f"bert-{kind}": {"start": "bert", "task": kind} for kind in KINDS[1:-1]},
    "bert-multi": {"start": "bert", "task": "multi", "learning_rate": 0.002, "epochs": 16},
    "t5-seq2seq": {"start": "t5", "task": "seq2seq"},
    "bart-seq2seq": {"start": "bart", "task": "seq2seq"},
    "elmo-tag": {"start": "elmo", "task": "tag"},
    "lora": {"start": "qwen3", "task": "classify", "method": "lora"},
    "student": {
        "start": "roberta",
        "task": "classify",
        "teacher": "gpt2-classify",
        "train": "few.jsonl",
        "unlabeled": ".",
    },
    "self-taught": {"start": "gpt2", "task": "classify", "train": "some.jsonl", "unlabeled": ".", "confidence": 0.6},
}
SHORT = {"epochs": 0.2, "batch_size": 7, "learning_rate": 0.002, "validation": 0.05, "validate_every": 3}
VARIANTS = {
    "frozen": {"start": "elmo", "task": "classify", "method": "frozen"},
    "lora-gpt2": {"start": "gpt2", "task": "pair", "method": "lora", "both_orders": True, "lm_loss": 0.5},
    "lora-t5": {"start": "t5", "task": "seq2seq", "method": "lora", "rank": 2},
    "lora-roberta": {"start": "roberta", "task": "regress", "method": "lora"},
    "lora-modernbert": {"start": "modernbert", "task": "tag", "method": "lora"},
    "lora-distilbert": {"start": "distilbert", "task": "multi", "method": "lora"},
    "prompt-bert": {"start": "bert", "task": "classify", "method": "prompt", "prompt_tokens": 12},
    "prompt-gpt2": {"start": "gpt2", "task": "seq2seq", "method": "prompt", "prompt_tokens": 12},
    "prompt-t5": {"start": "t5", "task": "seq2seq", "method": "prompt", "prompt_tokens": 3},
    "choice": {"start": "qwen3", "task": "choice", "lm_loss": 0.5, "teacher": "gpt2-choice"},
    "tag": {"start": "bert", "task": "tag", "teacher": "gpt2-tag", "unlabeled": "."},
    "span": {"start": "xlnet", "task": "answer-span", "teacher": "bert-answer-span"},
    "distilled": {"start": "bart", "task": "seq2seq", "teacher": "gpt2-seq2seq"},
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("finetunes")
    for family in {each["start"] for each in (LEARNERS | VARIANTS).values()}:
        finetunes.write_start(root / family, family)
    for kind in KINDS:
        finetunes.write_examples(root / f"{kind}.jsonl", kind, 320, seed=0)
        finetunes.write_examples(root / f"{kind}-dev.jsonl", kind, 40, seed=1)
    for name, count in {"few": 6, "some": 100}.items():
        finetunes.write_examples(root / f"{name}.jsonl", "classify", count, seed=2)
    stubborn = {
        "start": "gpt2",
        "task": "regress",
        "metric": "mse",
        "patience": 2,
        "validate_every": 2,
        "learning_rate": 3,
    }
    scenarios = {name: LEARNING | each for name, each in (LEARNERS | {"stubborn": stubborn}).items()}
    launch(root, 1, scenarios | {name: SHORT | each for name, each in VARIANTS.items()})
    return root


@pytest.fixture(scope="module")
def two_ranks(runs):
    scenarios = {f"{name}-{zero}": SHORT | each | {"zero": zero} for name, each in VARIANTS.items() for zero in (2, 3)}
    for name, each in VARIANTS.items():
        cut_off(runs / name, runs / f"{name}-moved")
        scenarios[f"{name}-moved"] = SHORT | each | {"zero": 1}
    launch(runs, 2, scenarios)
    return runs


def result(runs, name, kind, **more):
    settings = Evaluate(task=finetunes.task_of(kind), data=str(runs / f"{kind}-dev.jsonl"), **more)
    return evaluate([str(runs / name)], settings)[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_it_learns(runs, name):
    scores = {key: metric.value for key, metric in result(runs, name, LEARNERS[name]["task"]).metrics.items()}
    assert next(iter(scores.values())) > 0.85
    assert scores.get("mse", 0) < 150**2
    if "unlabeled" in LEARNERS[name]:
        assert stats(runs / name)["pseudo_labelled"] > 100


@pytest.mark.slow
def test_a_run_that_gets_worse_stops_and_keeps_its_best_weights(runs):
    figures, log = stats(runs / "stubborn"), read_jsonl(runs / "stubborn/metrics.jsonl")
    scores = {line["step"]: line["validation"] for line in log if "validation" in line}
    best = min(scores, key=scores.get)
    assert figures["validation"] == {"metric": "mse", "score": scores[best], "step": best}
    assert figures["steps"] == log[-1]["step"] == best + 4 < 144

    settings = Evaluate(task="regress", data=str(runs / "regress.jsonl"))
    [found], held = evaluate([str(runs / "stubborn")], settings), np.random.default_rng(0).permutation(320)[:32]
    assert found.metrics["mse"].on(held).value == pytest.approx(scores[best], rel=1e-3)


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.parametrize("layout", ["2", "3", "moved"])
@pytest.mark.parametrize("name", VARIANTS)
def test_two_ranks_train_and_choose_as_one_does(two_ranks, name, layout):
    one, two = two_ranks / name, two_ranks / f"{name}-{layout}"
    assert losses(two) == pytest.approx(losses(one), rel=2e-3)
    for key in ("step", "score"):
        assert stats(two)["validation"][key] == pytest.approx(stats(one)["validation"][key], rel=2e-3)
    assert bool(stats(two)["resumed_from_step"]) == (layout == "moved")
    ids = torch.tensor(pfm_core.load(one).inputs(["The warm mill"]))
    logits = [pfm_core.load(folder)(ids) for folder in (one, two)]
    if name == "span":  # a shift of all positions has no gradient, so Adam follows the rounding there
        logits = [each.log_softmax(1) for each in logits]
    torch.testing.assert_close(*logits, atol=5e-3, rtol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["frozen", "prompt-bert", "prompt-t5"])
def test_frozen_weights_stay_as_they_are(runs, name):
    before, after = (dict(pfm_core.load(runs / each).named_parameters()) for each in (VARIANTS[name]["start"], name))
    kept = [key for key in before.keys() & after.keys() if not key.startswith(("head", "pooler"))]
    texts = pfm_core.load(runs / name).tokenizer.text_size
    assert len(kept) > 20
    assert all(torch.equal(before[key][:texts], after[key][:texts]) for key in kept)
    assert stats(runs / name)["trained_parameters"] < 0.1 * stats(runs / name)["parameters"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in VARIANTS if name.startswith("lora")])
@torch.no_grad()
def test_the_adapter_in_peft_equals_the_merged_export(runs, name):
    import peft

    merged, ours = families.in_transformers(runs / name), pfm_core.load(runs / name)
    base = type(merged).from_pretrained(runs / VARIANTS[name]["start"], config=merged.config)
    ids = torch.tensor(ours.inputs(["The warm mill greets a pilot."]))
    given = {"input_ids": ids} | ({"labels": ids} if "t5" in name else {})
    untrained, expected = base(**given).logits, merged(**given).logits
    found = peft.PeftModel.from_pretrained(base, runs / name / "adapter")(**given).logits
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(untrained, expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prompt-gpt2", "gpt2-seq2seq"])
def test_a_decoder_writes_its_target_in_the_pipeline(runs, name):
    found, pipeline = (
        result(runs, name, "seq2seq", max_tokens=8),
        transformers.pipeline("text-generation", str(runs / name)),
    )
    for text, ours in zip(found.examples["text"][:3], found.predictions, strict=False):
        [theirs] = pipeline(text, do_sample=False, max_new_tokens=8, return_full_text=False)
        assert theirs["generated_text"].strip()
        assert ours["prediction"].replace("<|unk|>", "") == theirs["generated_text"].strip()


@pytest.mark.slow
def test_a_soft_prompt_is_exported_as_it_was_validated(runs):
    settings = Finetune(task="seq2seq", train=str(runs / "seq2seq.jsonl"))
    held = read_examples(settings.train, settings).take(np.random.default_rng(0).permutation(320)[:16])
    (model := pfm_core.load(runs / "prompt-t5")).head.weight.data[448:] = 0
    nats = np.concatenate(trainable(settings).nats(model, held))
    assert nats.mean() == pytest.approx(stats(runs / "prompt-t5")["validation"]["score"], rel=1e-4)
    assert json.loads((runs / "prompt-gpt2/generation_config.json").read_text())["suppress_tokens"] == [
        *range(440, 452)
    ]


def objective_of(tmp_path, family, kind, **more):
    settings = Finetune(
        task=finetunes.task_of(kind), train=finetunes.write_examples(tmp_path / "a.jsonl", kind, 9, 0), **more
    )
    start, examples = families.blueprint_of(family).model, read_examples(settings.train, settings)
    tokenizer = templated(start.architecture, start.tokenizer, None, settings)
    model = families.randomised(Blueprint.new(adapted(start.architecture, examples, settings), tokenizer, 0)).build()
    return model, trainable(settings), examples


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("bert", "pair"),
        ("bert", "multi"),
        ("gpt2", "classify"),
        ("roberta", "tag"),
        ("bert", "answer-span"),
        ("t5", "seq2seq"),
        ("bart", "seq2seq"),
        ("qwen3", "seq2seq"),
    ],
)
@torch.no_grad()
def test_the_packed_loss_is_that_of_transformers_on_each_example(tmp_path, family, kind):
    model, task, examples = objective_of(tmp_path, family, kind)
    lessons, theirs, expected = task.solved(model, examples), families.exported(model, tmp_path / "model"), 0
    for lesson in lessons:
        [reading] = lesson.readings
        given = {"input_ids": reading.source or reading.ids} | (
            {"token_type_ids": reading.segments} if reading.segments else {}
        )
        if kind == "answer-span":
            given, count = given | dict(zip(("start_positions", "end_positions"), lesson.answers, strict=True)), 2
        elif kind == "seq2seq":
            ignored = [-100] * (len(reading.ids) - len(reading.targets) + 1) * (not reading.source)
            given["input_ids"] = reading.source or [*reading.ids, reading.targets[-1]]
            given["labels"], count = [*ignored, *reading.targets], len(reading.targets)
        elif kind == "tag":
            given["labels"], count = [-100, *lesson.answers, -100], len(lesson.answers)
        else:
            given["labels"], count = lesson.answers[0].tolist(), np.size(lesson.answers)
        expected += count * theirs(**{key: torch.tensor([value]) for key, value in given.items()}).loss.item()
    objective = Supervised(model, lessons, 0, 0, None)
    assert objective(objective.prepare(range(9)))["task"].item() == pytest.approx(expected, rel=1e-4)


@torch.no_grad()
def test_choices_with_a_teacher_and_the_auxiliary_loss_follow_their_papers(tmp_path):
    model, task, examples = objective_of(tmp_path, "gpt2", "choice")
    teacher = [{"scores": list(range(len(choices)))} for choices in examples["choices"]]
    lessons, language = (
        task.solved(model, examples.having(teacher=teacher)),
        families.randomised(families.blueprint_of("gpt2")).build(),
    )
    expected = dict.fromkeys(["task", "distillation", "language_model"], 0)
    for lesson, found, answer in zip(lessons, task.predict(model, examples, quietly), examples["answer"], strict=True):
        scores = torch.tensor(found["scores"])
        expected["task"] -= scores.log_softmax(0)[answer].item()
        expected["distillation"] -= (
            4 * ((torch.arange(len(scores)) / 2).softmax(0) * (scores / 2).log_softmax(0)).sum().item()
        )
        for ids in (torch.tensor(reading.ids) for reading in lesson.readings):
            expected["language_model"] += (
                0.5 * F.cross_entropy(language(ids[None])[0, :-1], ids[1:], reduction="sum").item()
            )
    objective = Supervised(model, lessons, 0, 0.5, language.head)
    assert {term: total.item() for term, total in objective(objective.prepare(range(9))).items()} == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("family", families.SHAPES)
def test_every_family_has_gradients_for_every_task_that_suits_it(tmp_path, family):
    own = families.blueprint_of(family).model.architecture
    unsuited = {"seq2seq": not (own.attends and own.causal), "answer-span": family == "nnlm"}
    for kind in (kind for kind in KINDS if not unsuited.get(kind) and kind != "regress"):
        model, task, examples = objective_of(tmp_path, family, kind)
        objective = Supervised(model, task.solved(model, examples), 0, 0, None)
        assert objective(objective.prepare([]))["task"].item() == 0
        objective(objective.prepare(range(3)))["task"].backward()
        assert model.embedding.weight.grad.abs().sum() > 0

"""Slices of the sets whose scores are published, against the programs that they were published with."""

import numpy as np
import pytest
import transformers

from core.families import blueprint_of, downloaded, randomised
from core.peers import best_span, in_lm_eval, records_in, write_records
from pfm_core.models.folder import save_model
from pfm_core.tasks.evaluation import evaluate
from pfm_core.tasks.settings import Evaluate
from pfm_core.tasks.task import column

pytestmark = pytest.mark.slow


def result(model, data, **settings):
    return evaluate([model], Evaluate(data=str(data), **settings))[0]


@pytest.mark.parametrize(("layout", "shots"), [("piqa", 0), ("arc", 2), ("hellaswag", 0), ("lambada", 0)])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "qwen3"])
def test_lm_eval_gives_the_same_likelihoods_and_scores(real_data, tmp_path, name, layout, shots):
    """Also for an export of ours, whose context is so short that prompts are cut."""
    from lm_eval.models.huggingface import HFLM

    if name == "qwen3":
        save_model(randomised(blueprint_of(name, context=256)).build(), name := str(tmp_path / "model"))
    model, records = name if name.startswith("/") else downloaded(name), records_in(real_data / "tasks", layout)
    data, shown = write_records(tmp_path, records[:4], records[4 : 4 + shots])
    scores, logs, _ = in_lm_eval(HFLM(model, device="cpu", batch_size=4), layout, data, shown, shots)
    asking = {"shots": shots, "shots_from": shown} if shots else {}
    ours = result(model, data, task="last-word" if layout == "lambada" else "choice", layout=layout, **asking)
    found = column(ours.predictions, "log_likelihood" if layout == "lambada" else "scores")
    np.testing.assert_allclose(np.hstack(found), np.hstack(logs), rtol=1e-4, atol=1e-3)
    assert list(ours.stats()["metrics"].values()) == pytest.approx(list(scores.values()), rel=1e-3)


def test_sentiment_equals_the_pipelines(real_data):
    name = downloaded("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    ours = result(name, real_data / "tasks/glue/SST-2/dev.tsv.gz", task="classify", layout="sst2", limit=30)
    assert column(ours.predictions) == column(
        transformers.pipeline(model=name, task="text-classification")(ours.examples["text"]), "label"
    )
    assert ours.metrics["accuracy"].value > 0.85


def test_entities_are_found(real_data):
    ours = result(downloaded("dslim/bert-base-NER"), real_data / "tasks/conll2003/eng.testb.gz", task="tag", limit=60)
    assert ours.metrics["f1"].value > 0.9


def test_answers_equal_those_from_transformers(real_data):
    name = downloaded("distilbert/distilbert-base-cased-distilled-squad")
    ours = result(name, real_data / "tasks/squad/xquad.en.json.gz", task="answer-span", limit=12)
    peer = (
        transformers.AutoModelForQuestionAnswering.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    pairs = zip(ours.examples["question"], ours.examples["context"], strict=True)
    assert column(ours.predictions) == [best_span(*peer, *pair) for pair in pairs]

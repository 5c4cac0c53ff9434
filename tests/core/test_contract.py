"""What every neural family must do, with its own objective, on real text."""

import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch

import pfm_core
from core import families
from core.groups import cut_off, gradients_of, launch, losses, stats
from pfm_core.models.blueprint import Blueprint
from pfm_core.objectives.pretraining import Pretraining
from pfm_core.objectives.series import Texts
from pfm_core.shards.packing import IGNORE, Rows

pytestmark = [pytest.mark.slow, pytest.mark.lengthy]

LAYOUTS = {"zero2": {"zero": 2, "micro_batch": 2}, "zero3": {"zero": 3}, "bf16": {"zero": 2, "precision": "bf16"}}


@pytest.fixture(scope="module")
def news(real_data):
    return str(real_data / "corpus/news_reuters21578.jsonl.gz")


@pytest.fixture(scope="module")
def runs(tmp_path_factory, news):
    folder = tmp_path_factory.mktemp("contract")

    def scenarios(layouts):
        every = {"texts": news, "checkpoint_every": 3}
        return {
            f"{name}-{key}": {"family": name, **every, **own}
            for name in families.SHAPES
            for key, own in layouts.items()
        }

    launch(folder, 2, scenarios(LAYOUTS))
    for name in families.SHAPES:
        cut_off(folder / f"{name}-zero2", folder / f"{name}-again")
    launch(folder, 2, scenarios({"again": LAYOUTS["zero2"]}))
    launch(folder, 1, scenarios({"new": {"new": True, "checkpoint_every": 1000}}))
    return folder


def in_one_process(name, news):
    """The objective on a whole model, and the first step's batch."""
    objective, weights, schedule = families.training(name, news, new=False)
    objective = Pretraining.of(Blueprint(objective.model, weights).build().train(), objective.series)
    return objective, objective.prepare(range(schedule.batch_size))


def documents_of(rows):
    """Each alone in its row."""

    def cut(column):
        return np.split(column.reshape(1, -1), np.flatnonzero(rows.positions() == 0)[1:], axis=1)

    columns = zip(*map(cut, (rows.ids, rows.starts, rows.targets, *rows.extras.values())), strict=True)
    found = [
        Rows(ids, starts, targets, dict(zip(rows.extras, more, strict=True))) for ids, starts, targets, *more in columns
    ]
    found = [each for each in found if each.ids.size > 1 or (each.targets != IGNORE).any()]
    if rows.source:
        return [replace(each, source=source) for each, source in zip(found, documents_of(rows.source), strict=True)]
    return found


@pytest.mark.parametrize("name", families.SHAPES)
class TestEveryFamily:
    def test_the_loss_falls_under_the_defaults(self, runs, name):
        curve = list(losses(runs / f"{name}-new").values())
        assert statistics.fmean(curve[-5:]) < 0.93 * curve[0]
        assert not stats(runs / f"{name}-new")["rollbacks"]

    @torch.no_grad()
    def test_packed_equals_separate(self, news, name):
        objective, _ = in_one_process(name, news)
        series, texts = objective.series, [text[: 20 + 7 * n] for n, text in enumerate(families.texts_in(news)[:50])]
        packed = replace(series, sequences=Texts(texts, series.tokenizer, series.sequences.context)).rows(range(12))
        apart = list(map(objective, documents_of(packed)))
        assert len(apart) > 18
        for term, total in objective(packed).items():
            assert sum(each[term].item() for each in apart) == pytest.approx(total.item(), rel=1e-5)

    def test_two_ranks_have_the_gradients_of_one_process(self, runs, news, name):
        objective, batch = in_one_process(name, news)
        loss = sum(total / objective.counts(batch)[term] for term, total in objective(batch).items())
        loss.backward()
        expected = {key.removeprefix("model."): each.grad for key, each in objective.named_parameters()}
        for layout in ("zero2", "zero3"):
            assert losses(runs / f"{name}-{layout}")[1] == pytest.approx(loss.item(), rel=1e-5)
            found = gradients_of(runs / f"{name}-{layout}", expected)
            torch.testing.assert_close(found, expected, atol=2e-6 * loss.item(), rtol=1e-4)
        found, expected = (
            torch.cat(list(map(torch.flatten, each.values())))
            for each in (gradients_of(runs / f"{name}-bf16", expected), expected)
        )
        assert (found - expected).norm() < 0.2 * expected.norm()

    def test_resume_is_exact(self, runs, name):
        first, again = runs / f"{name}-zero2", runs / f"{name}-again"
        assert stats(again)["resumed_from_step"] == 3
        assert losses(again) == losses(first)
        assert (again / "model.safetensors").read_bytes() == (first / "model.safetensors").read_bytes()

    def test_the_export_gives_the_same_logits(self, runs, news, name):
        """In `transformers`. If that lacks the family, as ZeRO 2's export, but for the rounding that Adam amplifies."""
        ours = pfm_core.load(folder := runs / f"{name}-zero3")
        ids = torch.tensor(
            [ours.tokenizer.framed(ours.tokenizer.encode(text * 9), 48) for text in families.texts_in(news)[:3]]
        )
        if name in families.IN_TRANSFORMERS:
            families.assert_same_logits(ours, families.in_transformers(folder), ids)
        else:
            torch.testing.assert_close(ours(ids), pfm_core.load(runs / f"{name}-zero2")(ids), atol=1e-2, rtol=0)

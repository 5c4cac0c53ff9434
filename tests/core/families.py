"""A tiny model of any family, with its tokenizer and objective."""

import functools
import gzip
import json
import zlib
from dataclasses import replace

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache

from pfm_core.models.blueprint import Blueprint, shapes_of
from pfm_core.models.families import FAMILIES
from pfm_core.models.folder import save_model
from pfm_core.models.settings import Shape
from pfm_core.objectives.pretraining import Pretraining
from pfm_core.objectives.series import Series, Texts
from pfm_core.training import defaults
from pfm_core.training.settings import Pretrain
from pfm_tokenizers import train_tokenizer
from samples import stories

SHAPES = {
    name: {"family": name} for name, family in FAMILIES.items() if family.new and Shape(family=name).sketch().is_neural
}
SHAPES["t5-1.0"] = {"family": "t5", "version": "1.0"}
for name in ("qwen3", "llama", "mistral"):
    SHAPES[name]["kv_heads"] = 2
for name in ("mistral", "modernbert"):
    SHAPES[name]["window"] = 5
IN_TRANSFORMERS = [name for name, shape in SHAPES.items() if FAMILIES[shape["family"]].modules]


@functools.cache
def texts_in(file=None):
    """Real news, or else made-up stories."""
    if not file:
        return stories(300)
    with gzip.open(file) as lines:
        return [json.loads(line)["text"] for line, _ in zip(lines, range(600), strict=False)]


@functools.cache
def _tokenizer(kind, specials, file, size):
    return train_tokenizer([text[:1000] for text in texts_in(file)[:300]], size, kind, specials)


def tokenizer_of(name, file=None, size=440):
    family = FAMILIES[SHAPES[name]["family"]]
    return _tokenizer(family.tokenizer.get("kind", "bpe"), family.specials, file, size)


def settings_of(name, context=48, **more):
    return Pretrain(model={"layers": 2, "width": 32, "heads": 4, "context": context, **SHAPES[name]}, **more)


def blueprint_of(name, file=None, **more):
    settings, tokenizer = settings_of(name, **more), tokenizer_of(name, file)
    architecture = defaults.new_architecture(settings, 0, tokenizer.vocab_size)
    return Blueprint.new(settings.objective.settled(architecture).adapt(architecture), tokenizer, 0)


def series_of(name, file=None, size=440, seed=0, **more):
    settings, tokenizer = settings_of(name, **more), tokenizer_of(name, file, size)
    architecture = defaults.new_architecture(settings, 0, tokenizer.vocab_size)
    sequences = Texts(texts_in(file), tokenizer, defaults.training_context(settings, architecture))
    return Series(sequences, tokenizer, settings.objective.settled(architecture), seed)


def noise(name, shape):
    """No weight is 0 or 1, so that every gradient is there from the first step, and none can be mixed up unnoticed."""
    values = 0.2 * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return values + (len(shape) == 1 and name.endswith(".weight"))


def randomised(blueprint):
    shapes = shapes_of(blueprint.model)
    return replace(blueprint, weights=lambda name: noise(name, shapes[name]))


def training(name, file, new):
    """An objective, its model's weights and a schedule: a `new` model's usual ones, or a few steps from noise."""
    start, series = blueprint_of(name, file), series_of(name, file)
    budget = {"tokens": "24k", "batch_tokens": 12 * 48} if new else {"tokens": 1000, "batch_tokens": 6 * 48}
    schedule, _ = defaults.pretraining_schedule(settings_of(name, **budget), start.model.architecture, {}, {})
    return Pretraining.of(start.model, series), (start if new else randomised(start)).weights, schedule


def downloaded(name):
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip("not downloaded; `make hub-models` does that")
    return name


def exported(model, folder):
    save_model(model, str(folder))
    return in_transformers(folder)


def in_transformers(folder):
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    theirs, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return theirs


@torch.no_grad()
def assert_same_logits(ours, theirs, ids, tolerance=1e-4):
    """Of the head that the model has, for texts of one length."""
    own, arguments = ours.architecture, {}
    if own.output == "sequence":
        targets = ids.flip(1)[:, :20]
        found, expected = ours(ids, targets), theirs(ids, labels=targets.contiguous()).logits
    else:
        if own.network == "two-stream":
            arguments["token_type_ids"] = 2 * (ids == ours.tokenizer.frames[0][-1].id)
        found, output = ours(ids).squeeze(-1), theirs(ids, **arguments)
        expected = torch.stack(output[:2], -1) if own.output == "spans" else output[0]
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)

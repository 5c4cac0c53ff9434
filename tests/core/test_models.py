import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache

import pfm_core
from core.families import IN_TRANSFORMERS, SHAPES, assert_same_logits, blueprint_of, exported, randomised
from pfm_core.errors import Mistake
from pfm_core.inference import scoring
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.families import FAMILIES
from pfm_core.models.folder import open_model, save_model
from pfm_core.models.settings import SIZES, Shape, nominal_parameters
from pfm_core.shards.packing import IGNORE, Rows
from samples import stories

DECODERS = ["qwen3", "llama", "gpt2", "mistral"]


def model_of(name, **more):
    return randomised(blueprint_of(name, **more)).build()


def some_ids(model):
    return torch.tensor(model.inputs([text * 9 for text in stories(2)]))


@pytest.fixture
def model():
    return model_of("qwen3")


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_transformers_loads_the_export_and_we_load_theirs(name, tmp_path):
    model, text = model_of(name), "The  warm mill, 7 é\n"
    assert_same_logits(model, theirs := exported(model, tmp_path), ids := some_ids(model))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [tokenizer(text).input_ids] == model.inputs([text])
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="30kB")
    tokenizer.save_pretrained(tmp_path / "theirs")
    loaded = pfm_core.load(tmp_path / "theirs")
    torch.testing.assert_close(loaded(ids), model(ids), atol=1e-5, rtol=0)
    assert (loaded.architecture, loaded.inputs([text])) == (model.architecture, model.inputs([text]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen2ForCausalLM", {"num_key_value_heads": 2}),
        ("MistralForCausalLM", {"num_key_value_heads": 2, "sliding_window": None}),
        ("ElectraForMaskedLM", {"embedding_size": 16}),
        ("BertModel", {}),
        ("BertForTokenClassification", {}),
    ],
)
def test_we_load_models_that_only_transformers_makes(name, options, tmp_path):
    torch.manual_seed(0)
    save_model(made := model_of("bert"), str(tmp_path))
    kind = getattr(transformers, name)
    shape = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 48}
    theirs = kind(kind.config_class(vocab_size=448, **shape, **options)).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    theirs.save_pretrained(tmp_path)
    ours = pfm_core.load(tmp_path)
    assert_same_logits(ours, theirs if ours.architecture.outputs else theirs.base_model, some_ids(made))
    assert_same_logits(ours, exported(ours, tmp_path / "again"), some_ids(made))


@torch.no_grad()
def test_segments_and_the_sentence_head_agree_with_transformers(tmp_path):
    model = model_of("bert")
    theirs, pair = (
        exported(model, tmp_path),
        transformers.AutoTokenizer.from_pretrained(tmp_path)("A mill.", "The otter"),
    )
    rows = replace(Rows.of(np.array([pair.input_ids])), extras={"segments": np.array([pair.token_type_ids])})
    expected = theirs(torch.tensor([pair.input_ids]), token_type_ids=torch.tensor([pair.token_type_ids]))
    torch.testing.assert_close(
        model.sentence_head(model.pooler(model.read(rows)[:1])), expected.seq_relationship_logits
    )


@torch.no_grad()
def test_two_stream_attention_agrees_with_transformers(tmp_path):
    theirs, ids = exported(model := model_of("xlnet"), tmp_path), some_ids(model)[:1]
    order, segments = np.zeros(ids.shape, int), (np.arange(48) > 20)[None].astype(int)
    order[0, [3, 4, 5, 30, 41]] = [4, 1, 5, 3, 2]
    rows = replace(
        Rows.of(ids.numpy()), targets=np.where(order, ids, IGNORE), extras={"order": order, "segments": segments}
    )
    hidden = torch.tensor((order[:, None] >= order[..., None]) & (order[:, None] > 0)).float()
    mapping = torch.eye(48)[None, order[0] > 0]
    expected = theirs(ids, perm_mask=hidden, target_mapping=mapping, token_type_ids=torch.tensor(segments)).logits[0]
    torch.testing.assert_close(model.head(model.scored(rows)[0]), expected, atol=1e-4, rtol=0)


def test_transformer_xl_equals_reading_one_segment_after_another():
    """With a memory that gets no gradient, written from the paper's equations."""
    model, size, width, heads = model_of("transformer-xl"), 12, 32, 4
    ids, memories, outputs = some_ids(model)[0], [torch.zeros(0, width)] * 2, []
    for segment in ids.split(size):
        x = model.embedding(segment) * width**0.5
        for layer, block in enumerate(model.blocks):
            own, seen = block.attention, torch.cat([memories[layer], x])
            memories[layer] = x.detach()
            distance = torch.arange(len(seen))[-size:, None] - torch.arange(len(seen))
            angles = distance[..., None] / 10_000 ** (torch.arange(0, width, 2) / width)
            places, query = own.position(torch.cat([angles.sin(), angles.cos()], -1)), own.query(x)[:, None]
            products = (query + own.content_bias) * own.key(seen) + (query + own.position_bias) * places
            scores = products.unflatten(-1, (heads, -1)).sum(-1) / (width / heads) ** 0.5
            weights = scores.masked_fill(((distance < 0) | (distance > size))[..., None], -torch.inf).softmax(1)
            mixed = (weights[..., None] * own.value(seen).unflatten(-1, (heads, -1))).sum(1)
            x = block.attention_norm(x + own.out(mixed.flatten(1)))
            x = block.mlp_norm(x + block.mlp(x))
        outputs.append(model.head(x))

    def with_gradients(logits):
        return logits, torch.autograd.grad(logits[-size:].square().mean(), list(model.parameters()))

    torch.testing.assert_close(
        with_gradients(model(ids[None])[0]), with_gradients(torch.cat(outputs)), atol=1e-4, rtol=0
    )


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_elmo_equals_torch_lstms_and_spells_new_words():
    model = model_of("elmo")
    [ids] = model.inputs(["The zebra greets a zebu."])
    assert len(set(ids)) == 8
    onward, backward = model.directions(Rows.of(np.array([ids])))
    gates = torch.arange(512).view(4, -1)[[0, 1, 3, 2]].flatten()  # in torch's order
    for layers, lstms, turn in ((onward, model.onward, lambda x: x), (backward, model.backward, lambda x: x.flip(0))):
        x, lstm = turn(model.word_vectors(np.array(ids))), torch.nn.LSTM(32, 128, proj_size=32)
        for depth, own in enumerate(lstms):
            weights = [own.input[gates], own.hidden[gates], own.bias[gates], 1.0 * (gates // 128 == 1), own.projection]
            x = torch.func.functional_call(lstm, dict(zip(lstm.state_dict(), weights, strict=True)), x)[0] + depth * x
        found, expected = (
            (each, torch.autograd.grad(each.square().mean(), list(lstms.parameters())))
            for each in (layers[-1], turn(x))
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_surprise_equals_the_loss_in_transformers(name, tmp_path):
    theirs, texts, expected = exported(model := model_of(name), tmp_path), [*stories(6), "", "x"], 0
    for text in texts:
        ids = [model.tokenizer.bos_id, *model.tokenizer.encode(text)]
        for start in range(0, len(ids) - 1, 48):
            window = torch.tensor(ids[start : start + 49])
            logits = theirs(window[None, :-1]).logits[0]
            expected += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    tokens = sum(len(model.tokenizer.encode(text)) for text in texts)
    nats, count = scoring.surprise(model, texts)
    assert (nats.sum(), count) == (pytest.approx(expected, rel=1e-5), tokens)
    assert nats == pytest.approx([scoring.surprise(model, [text])[0][0] for text in texts], rel=1e-4)


@pytest.mark.parametrize("name", SHAPES)
def test_a_new_classifier_keeps_all_weights_but_the_head(name, tmp_path):
    save_model(model := model_of(name), str(tmp_path))
    with open_model(str(tmp_path), lambda own: own.for_output("labels", ("a", "b"))) as blueprint:
        before, after = dict(model.named_parameters()), dict(blueprint.build().named_parameters())
    assert not after["head.weight"].any()
    assert all(key.startswith(("head", "pooler", "mix")) for key in after.keys() - before.keys())
    for key in after.keys() & before.keys() - {"head.weight", "head.bias", *["norm.weight"] * (name == "t5-1.0")}:
        torch.testing.assert_close(after[key], before[key])


HUB = (Path(__file__).parents[1] / "hub-models.txt").read_text().split()


@pytest.mark.parametrize("name", [HUB[0], *(pytest.param(name, marks=pytest.mark.slow) for name in HUB[1:])])
def test_hub_models_agree_with_transformers(name):
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip("not downloaded; `make hub-models` does that")
    ours, tokenizer = pfm_core.load(name), transformers.AutoTokenizer.from_pretrained(name)
    text = (
        "In 1987, the river Thames froze — or so says Zürich's paper. " * 9
        + (tokenizer.mask_token or "")
        + "<|endoftext|>"
    )
    kind = getattr(transformers, FAMILIES[ours.architecture.family].classes[ours.architecture.output])
    ids = tokenizer(text, return_tensors="pt").input_ids
    assert ours.tokenizer.encode_prompt(text) == ids[0].tolist()
    assert_same_logits(ours, kind.from_pretrained(name, dtype=torch.float32), ids, tolerance=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "qwen3, llama, gpt2, .*bert"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type: yarn"),
        ({"hidden_size": None}, "whole shape"),
        ({"pfm_format": 99}, "newer pfm"),
        (
            {
                "num_hidden_layers": 3,
            },
            "lacks the weight",
        ),
    ],
)
def test_what_would_load_wrongly_is_refused(model, tmp_path, change, message):
    save_model(model, str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(Mistake, match=message):
        pfm_core.load(tmp_path)


@pytest.mark.parametrize("size", SIZES)
def test_sizes_are_near_their_names(size):
    vocabulary = 4096 if size in ("1m", "5m", "20m") else 32768
    assert 0.8 < Shape().architecture(size, vocabulary).matrix_parameters / nominal_parameters(size) < 1.4


@pytest.mark.parametrize("name", SHAPES)
def test_the_estimate_of_the_parameters_is_near(name):
    with torch.device("meta"):
        model = Blueprint.new(Shape(**SHAPES[name] | {"kv_heads": None}).architecture("20m", 8192), None, 0).model
    assert 0.7 < model.architecture.parameters / sum(each.numel() for each in model.parameters()) < 1.1

import json

import pytest
import torch
import transformers
from huggingface_hub import try_to_load_from_cache

import pfm_core
from pfm_core.errors import Mistake
from pfm_core.inference import scoring
from pfm_core.inference.generation import generate
from pfm_core.models.families import FAMILIES
from pfm_core.models.folder import save_model
from pfm_core.models.head import Head
from pfm_core.models.settings import SIZES, Shape, nominal_parameters
from pfm_core.models.transformer import Transformer
from pfm_core.objectives.classification import Classification
from pfm_core.shards.packing import pack
from samples import stories


@pytest.fixture(params=FAMILIES)
def model(request, tokenizer):
    """Every weight is random, norms and biases too, so that none can be mixed up unnoticed."""
    grouped = None if request.param == "gpt2" else 2
    shape = Shape(family=request.param, layers=2, width=32, heads=4, kv_heads=grouped, context=48)
    model = Transformer(shape.architecture("1m", tokenizer.vocab_size), tokenizer)
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def exported(model, folder, kind=transformers.AutoModelForCausalLM):
    save_model(model, str(folder))
    theirs, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return theirs


@torch.no_grad()
def test_transformers_loads_the_export_and_we_load_theirs(model, tmp_path):
    ids = torch.randint(400, (2, 48))
    theirs = exported(model, tmp_path)
    torch.testing.assert_close(model(ids), theirs(ids).logits, atol=1e-4, rtol=0)
    theirs.save_pretrained(tmp_path / "theirs", max_shard_size="30kB")
    transformers.AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "theirs")
    loaded = pfm_core.load(tmp_path / "theirs")
    assert torch.equal(loaded(ids), model(ids))
    assert loaded.tokenizer.encode("The warm mill") == model.tokenizer.encode("The warm mill")


def test_packed_loss_and_gradients_equal_those_of_the_documents_apart(model):
    documents = [torch.randint(400, (length,)).tolist() for length in (40, 7, 20, 2, 11, 30)]
    objective = Classification(model, ["a", "b"], ["x", "y"], 0)
    objective.model.head = Head(32, 400)

    def loss_and_gradient(batches):
        model.zero_grad()
        rows = [pack([ids[:-1] for ids in batch], [ids[1:] for ids in batch]) for batch in batches]
        loss = sum(objective(each)["cross_entropy"] for each in rows)
        loss.backward()
        return loss, model.embedding.weight.grad.clone(), sum(len(each.ids) for each in rows)

    *packed, rows = loss_and_gradient([documents])
    *apart, _ = loss_and_gradient([[document] for document in documents])
    assert rows < len(documents)
    torch.testing.assert_close(packed, apart, atol=1e-4, rtol=1e-4)


def test_greedy_generation_equals_that_of_transformers(model, tmp_path):
    prompt = model.tokenizer.encode("The warm")
    ids = exported(model, tmp_path).generate(torch.tensor([prompt]), max_new_tokens=25, do_sample=False)[0].tolist()
    assert len(ids) > len(prompt) + 3
    assert "The warm" + generate(model, "The warm", 25, temperature=0) == model.tokenizer.decode(ids).removesuffix(
        "<|endoftext|>"
    )


def test_generation_is_seeded_and_goes_past_the_context(model):
    assert generate(model, "", 120, seed=1) == generate(model, "", 120, seed=1) != generate(model, "", 120, seed=2)
    with pytest.raises(Mistake, match="at most 48"):
        generate(model, "1 2 3 " * 40)


@torch.no_grad()
def test_surprise_equals_the_loss_in_transformers(model, tmp_path):
    theirs, texts, expected = exported(model, tmp_path), [*stories(6), "", "x"], 0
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


def test_a_classifier_works_in_a_transformers_pipeline(model, tmp_path):
    torch.nn.init.normal_(model.as_classifier(("a", "b", "c")).head.weight)
    exported(model, tmp_path, transformers.AutoModelForSequenceClassification)
    texts = [story[:length] for length, story in enumerate(stories(40), 5)]
    expected = [
        each["label"] for each in transformers.pipeline("text-classification", str(tmp_path))(texts, batch_size=8)
    ]
    assert scoring.classify(pfm_core.load(tmp_path), texts) == expected


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_hub_models_agree_with_transformers(name):
    if not isinstance(try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip("not downloaded; `make hub-models` does that")
    text = "In 1987, the river  Thames froze —\n\tor so says 東京's paper.<|endoftext|>"
    ours, theirs = pfm_core.load(name), transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert ours.tokenizer.encode_prompt(text) == ids[0].tolist()
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "qwen3, llama, gpt2"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "rope_type: yarn"),
        ({"pfm_format": 99}, "newer pfm"),
        ({"num_hidden_layers": 3, "n_layer": 3}, "lacks the weight"),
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

"""GGUF files, as llama.cpp's server reads them."""

from contextlib import contextmanager

import gguf
import httpx
import pytest
import torch

import pfm_core
from core import families
from core.chats import message
from pfm_core.errors import Mistake
from pfm_core.inference.generation import Sampling, sample
from pfm_core.models.blueprint import Blueprint
from pfm_core.models.families import FAMILIES
from pfm_core.models.folder import save_model
from pfm_core.models.llama_cpp import write_gguf
from pfm_tokenizers import train_tokenizer
from pfm_tokenizers.chat import with_template
from samples import stories, wait_for
from services import free_port, listens, program, running

TEXTS = [*stories(3, seed=9), " two  spaces\n\n\tand a tab ", "It's 12345 o'clock, <b>naïve</b> 漢字 🙂!", "a\r\nb"]
TALK = [
    message("system", "Be brief."),
    message("user", "Hi"),
    message("assistant", "Yes?"),
    message("user", "Name a river."),
]


def write_model(folder, family, kind="bpe", **shape):
    tokenizer = with_template(train_tokenizer(stories(100) + TEXTS[3:] * 9, 450, kind))
    shape = {"layers": 2, "width": 64, "heads": 4, "kv_heads": 2, "context": 256, "vocab_size": 456} | shape
    model = families.randomised(Blueprint.new(FAMILIES[family].architecture(**shape), tokenizer, 0)).build()
    is_text = [each.isascii() and not each.startswith("<|") for each in tokenizer.spellings]
    model.head.weight.data *= torch.tensor(is_text + [0] * (456 - len(is_text)))[:, None]  # its server wants UTF-8
    save_model(model, str(folder))
    return str(folder)


@contextmanager
def served(model, folder, quantize):
    write_gguf(model, file := f"{folder}/{quantize}.gguf", quantize)
    command = [program("llama-server"), "--model", file, "--port", port := free_port(), "--ctx-size", 256, "--offline"]
    with (
        running([*command, "--threads", 1], folder / "log"),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        wait_for(lambda: listens("127.0.0.1", port) and client.get("/health").is_success)
        yield lambda path, **body: client.post(path, json=body).raise_for_status().json()


def assert_alike(name, ask, texts, tokens):
    model = pfm_core.load(name)
    for text in texts:
        assert ask("/tokenize", content=text, add_special=True)["tokens"] == model.tokenizer.encode_prompt(text)
    ids = model.tokenizer.chat.encode([model.tokenizer.chat.written(TALK, None)])[0][0].tolist()
    assert ask("/tokenize", content=ask("/apply-template", messages=TALK)["prompt"])["tokens"] == ids
    [ours] = sample(model, [ids], Sampling(tokens))
    theirs = ask("/completion", prompt=ids, n_predict=tokens, temperature=0, return_tokens=True)
    assert theirs["tokens"] == ours
    return model.decode(ours)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "shape"),
    [
        ("qwen3", "bpe", {"head_width": 32, "tied": True}),
        ("llama", "byte-bpe", {"rope_theta": 500.0}),
        ("mistral", "bpe", {"window": 200}),
        ("qwen2", "byte-bpe", {"mlp_width": 80}),
    ],
)
def test_each_family_has_the_same_ids_and_greedy_text(tmp_path, family, kind, shape):
    model = write_model(tmp_path / "model", family, kind, **shape)
    with served(model, tmp_path, "f16") as ask:
        assert_alike(model, ask, TEXTS, 12)


@pytest.mark.slow
@pytest.mark.parametrize("quantize", ["f16", "q8_0"])
def test_a_published_model_has_too(tmp_path, quantize, real_data):
    model = families.downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")
    with served(model, tmp_path, quantize) as ask:
        reply = assert_alike(model, ask, TEXTS + families.texts_in(real_data / "corpus/web_c4.jsonl.gz")[:100], 8)
        answer = ask("/v1/chat/completions", messages=TALK, temperature=0, max_tokens=200)["choices"][0]
    assert (answer["finish_reason"], answer["message"]["content"][:10]) == ("stop", reply[:10])


def test_q8_0_keeps_the_weights_and_leaves_out_rows_that_it_cannot_hold(tmp_path):
    write_gguf(model := write_model(tmp_path / "model", "qwen3", mlp_width=80), file := f"{tmp_path}/a.gguf", "q8_0")
    tensors = {each.name: each for each in gguf.GGUFReader(file).tensors}
    assert [tensors[f"blk.1.{name}.weight"].tensor_type.name for name in ("ffn_up", "ffn_down", "ffn_norm")] == [
        "Q8_0",
        "F16",
        "F32",
    ]
    found = gguf.dequantize((up := tensors["blk.1.ffn_up.weight"]).data, up.tensor_type)
    torch.testing.assert_close(
        torch.tensor(found), pfm_core.load(model).blocks[1].mlp.up.weight.data, atol=0.005, rtol=0
    )


def test_what_llama_cpp_would_get_wrong_is_refused_and_no_other_file_is_lost(tmp_path):
    file = tmp_path / "a.gguf"
    with pytest.raises(Mistake, match="other token ids"):
        write_gguf(write_model(tmp_path / "unigram", "llama", "unigram"), str(file))
    with pytest.raises(Mistake, match="This gpt2"):
        write_gguf(write_model(tmp_path / "gpt2", "gpt2", kv_heads=4), str(file))
    assert not file.exists()
    for _ in range(2):
        write_gguf(model := write_model(tmp_path / "model", "llama"), str(file))
    file.write_bytes(b"GGUF of someone else")
    with pytest.raises(Mistake, match="did not write it"):
        write_gguf(model, str(file))

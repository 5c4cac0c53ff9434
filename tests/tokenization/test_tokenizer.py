import gzip
import json

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pfm_core import storage
from pfm_tokenizers import Tokenizer, train_tokenizer
from samples import stories

AWKWARD = [" ", "  ", "\t", "\n", "\r\n", "▁", "▅", "\0", "\x1f", "\ufdd0", "<|endoftext|>", "<0x41>", "the", "é", "猫"]
texts = st.text() | st.lists(st.sampled_from(AWKWARD)).map("".join)


@pytest.fixture(scope="module")
def trained():
    """Trained on the awkward strings too, so that any token that they could corrupt is learnt."""
    return train_tokenizer(
        [*stories(100), *["".join(AWKWARD), " ".join(AWKWARD), "\t\tif x:\n\t\t\ty\n    z"] * 50], 450
    )


@pytest.fixture(scope="module")
def theirs(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    storage.write_folder(str(folder), trained.files())
    assert Tokenizer.load(folder).files() == trained.files()
    return AutoTokenizer.from_pretrained(folder)


@given(text=texts)
@example(text=" ▁ a  b ")
def test_any_text_round_trips_and_transformers_agrees(trained, theirs, text):
    ids = trained.encode(text)
    assert trained.decode(ids) == text
    assert theirs(text).input_ids == ids
    assert theirs.decode(ids) == text
    assert not {trained.eos_id, trained.pad_id} & set(ids)


@given(column=st.lists(texts, max_size=8))
def test_column_encoding_gives_the_same_ids(trained, column):
    sliced = pa.array(["left out", *column], pa.string())[1:]
    assert trained.encode_column(sliced).to_pylist() == [trained.encode(text) for text in column]


def test_column_encoding_of_real_text(real_data):
    with gzip.open(real_data / "corpus/multilingual/udhr.jsonl.gz") as file:
        texts = [json.loads(line)["text"][:3000] for line in file] + ["ab" * 50_000, " " * 10_001]
    tokenizer = train_tokenizer(texts, 4000)
    assert tokenizer.encode_column(pa.array(texts)).to_pylist() == [tokenizer.encode(text) for text in texts]


def test_whitespace_is_learnt(trained):
    assert len(trained.encode("\t\t")) == 1


def test_a_long_document_is_learnt_from():
    assert len(train_tokenizer(["zyzzyva quokka " * 20_000], 300).encode(" quokka")) == 1


def test_more_characters_than_tokens():
    text = "".join(map(chr, range(0x4E00, 0x5E00))) * 3
    tokenizer = train_tokenizer([text], 400)
    assert tokenizer.vocab_size == 400
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_small_corpus_gives_a_smaller_vocabulary():
    assert 259 < train_tokenizer(["to be or not to be"], 5000).vocab_size < 400

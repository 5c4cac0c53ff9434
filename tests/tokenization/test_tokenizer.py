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


KINDS = [("unigram", "t5"), ("byte-bpe", "roberta"), ("bpe", "xlnet"), ("wordpiece", "bert"), ("word", "elmo")]
NAMES = ["</s>", "<s>", "<unk>", "[MASK]", "<mask>", "<extra_id_0>", "<cls>", "\xa0", "\u3000", "\x85", "it's", "1.5"]
awkward = st.text() | st.lists(st.sampled_from(AWKWARD + NAMES)).map("".join)


@pytest.fixture(scope="module", params=KINDS, ids=str)
def other(request):
    corpus = [*stories(100), *["".join(AWKWARD + NAMES), " ".join(AWKWARD + NAMES)] * 50]
    first, second = (train_tokenizer(corpus, 560, *request.param) for _ in range(2))
    assert first.files() == second.files()
    return first


@given(column=st.lists(awkward, max_size=4))
def test_each_kind_encodes_columns_alike_and_keeps_special_names_as_text(other, column):
    encoded = list(map(other.encode, column))
    assert other.encode_column(pa.array(["left out", *column], pa.string())[1:]).to_pylist() == encoded
    assert {token for ids in encoded for token in ids} & set(other.specials.values()) <= {other.unknown_id}
    if other.config["pfm_kind"] not in ("wordpiece", "word"):
        assert list(map(other.decode, encoded)) == column


def test_transformers_frames_texts_and_pairs_as_we_do(other, tmp_path):
    storage.write_folder(str(tmp_path), other.files())
    theirs, first, second = AutoTokenizer.from_pretrained(tmp_path), "The warm mill.", "A cold otter"
    assert theirs(first, truncation=True, max_length=4).input_ids == other.framed(other.encode(first), 4)
    before, between, after = ([each.id for each in other.frames[1] if each.place == place] for place in range(3))
    assert theirs(first, second).input_ids == before + other.encode(first) + between + other.encode(second) + after


def test_words_are_lowercased_counted_and_charged_when_unknown():
    tokenizer = train_tokenizer(["It's 1,000.5 well-known, it's TRUE; true,"], 300, "word", "words", True, min_count=2)
    assert tokenizer.words("It's 1,000.5 well-known,") == ["it's", "1,000.5", "well-known", ","]
    assert tokenizer.tokens[4:] == [",", "it's", "true"]
    assert tokenizer.spelling_nats("true café") == pytest.approx(5 * 8 * 0.693147)

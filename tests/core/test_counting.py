"""n-grams, GloVe and word2vec, without Ray, against plain references, KenLM and gensim."""

import math
import random
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch

import pfm_core
from core.families import texts_in
from pfm_core import storage
from pfm_core.counting import glove, kneser_ney, pairs, word2vec
from pfm_core.counting.chunks import Chunk
from pfm_core.counting.fitting import Fitting
from pfm_core.errors import Failure
from pfm_core.inference.scoring import surprise
from pfm_core.inference.vectors import word_vectors
from pfm_core.models.settings import Shape
from pfm_core.objectives.series import Texts
from pfm_core.objectives.settings import Objective
from pfm_core.pieces import Store, parquet
from pfm_core.shards.writing import token_parquet
from pfm_core.training.schedule import Schedule
from pfm_core.training.settings import Placement
from pfm_tokenizers import train_tokenizer
from samples import MOODS, NOUNS, VERBS, stories


class Corpus:
    def __init__(self, folder, texts):
        self.folder, self.texts, store = folder, texts, Store(str(folder))
        self.tokenizer = train_tokenizer(texts, 3000, "word", "words", lowercase=True, min_count=2)
        storage.write_folder(f"{folder}/tokenizer", self.tokenizer.files())
        self.documents, self.chunks = list(map(self.tokenizer.encode, texts)), []
        for some in (self.documents[::2], self.documents[1::2]):
            content, _ = token_parquet(pa.table({"id": range(len(some))}), pa.array(some), 3000)
            self.chunks.append(Chunk(store, [(store.put_bytes("shards", content), 0)]))

    def shuffle(self, count, *arguments, partitions=3):
        return list(zip(*(count(chunk, *arguments, partitions) for chunk in self.chunks), strict=True))

    def fitting(self, shape, objective=None, steps=1, rate=0.05, name="model"):
        architecture = Shape(**shape).architecture("1m", self.tokenizer.vocab_size)
        objective, schedule = (
            Objective.model_validate(objective).settled(architecture),
            Schedule(steps, 8, "", rate, 0, 0, 1),
        )
        placement, folder = Placement(checkpoint_every=4), f"{self.folder}/{name}"
        return Fitting(architecture, f"{self.folder}/tokenizer", objective, schedule, steps, 0, placement, 1, folder)

    def ngrams(self, order, prune, partitions=3):
        parts = self.shuffle(kneser_ney.windows, order, (1, 2), partitions=partitions)
        fitting = self.fitting({"family": "ngram", "order": order})
        storage.write(held_out := f"{self.folder}/held_out.parquet", parquet(pa.table({"text": self.texts[:2]})))
        kneser_ney.fit(fitting, [kneser_ney.count(each, 1, prune) for each in parts], held_out)
        return pfm_core.load(fitting.folder)

    def word2vec(self, objective, progress=lambda done, total: None, **more):
        fitting = self.fitting({"family": "word2vec", "width": 16}, {"subsample": 0.05, **objective}, 12, **more)
        counts = sum(pairs.word_counts(chunk, self.tokenizer.vocab_size) for chunk in self.chunks)
        found = [word2vec.find_phrases(each, counts, fitting.tokenizer) for each in self.shuffle(pairs.neighbours)]
        word2vec.fit(fitting, lambda: Texts(self.texts, self.tokenizer, 400), counts, found, progress)
        return dict(zip(*word_vectors(pfm_core.load(fitting.folder)), strict=True))


@pytest.fixture
def news(real_data, tmp_path):
    return Corpus(tmp_path, [*texts_in(str(real_data / "corpus/news_reuters21578.jsonl.gz"))[:150], "", "oil"])


@pytest.fixture
def made_up(tmp_path):
    texts = stories(800)
    return Corpus(tmp_path, [f"{text} Kuala Lumpur wakes." if n % 20 == 0 else text for n, text in enumerate(texts)])


def chen_and_goodman(documents, order, vocab_size):
    """The chance of an n-gram's last word, by dictionaries and recursion."""
    seen, counts = Counter(), Counter()
    for text in ((1, *ids, 2) for ids in documents):
        seen.update(text[at : at + n] for n in range(1, order + 1) for at in range(len(text) - n + 1))
    counts.update(gram[1:] for gram in seen if len(gram) > 1)
    counts.update({gram: times for gram, times in seen.items() if len(gram) == order or (gram[0] == 1 and gram[1:])})
    how_many, followers = Counter((len(gram), count) for gram, count in counts.items()), defaultdict(list)
    for gram, count in counts.items():
        followers[gram[:-1]].append(count)

    def discount(n, count):
        k, y = min(count, 3), how_many[n, 1] / (how_many[n, 1] + 2 * how_many[n, 2])
        return k and k - (k + 1) * y * how_many[n, k + 1] / how_many[n, k]

    def chance(gram):
        lower, after = chance(gram[1:]) if gram[1:] else 1 / (vocab_size - 2), followers[gram[:-1]]
        saved = sum(discount(len(gram), count) * times for count, times in Counter(after).items())
        return (counts[gram] - discount(len(gram), counts[gram]) + saved * lower) / sum(after) if after else lower

    return chance


@pytest.mark.parametrize("order", [2, 4])
def test_kneser_ney_equals_the_papers_formulas(news, order):
    model, chance = news.ngrams(order, prune=0), chen_and_goodman(news.documents, order, news.tokenizer.vocab_size)
    texts = [news.texts[3][:200], "the oil company said it zzz bank of cocoa", ""]
    framed = [(1, *news.tokenizer.encode(text), 2) for text in texts]
    expected = [-sum(math.log(chance(ids[max(0, at - order) : at])) for at in range(2, len(ids) + 1)) for ids in framed]
    assert surprise(model, texts)[0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("prune", [0, 1, 3])
def test_chances_sum_to_one_and_do_not_depend_on_the_partitions(news, prune):
    grams = news.ngrams(4, prune).grams
    for at in range(1, 60, 4):
        assert np.exp(grams.following([1, *news.documents[5]][:at])).sum() == pytest.approx(1, abs=1e-4)
    assert np.array_equal(news.ngrams(4, prune, partitions=1).grams.values, grams.values)


@pytest.mark.parametrize(("order", "prune"), [(2, 0), (3, 0), (5, 1)])
def test_kenlm_reads_the_same_perplexity_from_the_arpa_file(news, real_data, order, prune):
    kenlm = pytest.importorskip("kenlm", reason="`make kenlm` installs it")
    model, texts = news.ngrams(order, prune), texts_in(str(real_data / "corpus/news_reuters21578.jsonl.gz"))[140:180]
    theirs = kenlm.Model(f"{news.folder}/model/model.arpa")
    expected = [theirs.perplexity(" ".join(model.tokenizer.words(text))) for text in texts]
    tokens = np.array([len(model.tokenizer.encode(text)) + 1 for text in texts])
    assert np.exp(surprise(model, texts)[0] / tokens) == pytest.approx(expected, rel=1e-4)


def test_a_corpus_of_three_words_gives_a_proper_model(tmp_path):
    assert np.exp(Corpus(tmp_path, ["a b", "a"]).ngrams(5, 1).grams.following([1, 4])).sum() == pytest.approx(1)


def test_co_occurrences_equal_a_plain_count(news):
    expected = Counter()
    for ids in ([token for token in document if token] for document in news.documents):
        for at, word in enumerate(ids):
            for distance, other in enumerate(ids[at + 1 : at + 4], 1):
                expected[min(word, other), max(word, other)] += 1 / distance
    found = np.concatenate(list(map(pairs.summed, news.shuffle(pairs.co_occurrences, 3, 0)))).tolist()
    assert len(found) == len(expected)
    assert {(first, second): count for first, second, count in found} == pytest.approx(expected, rel=1e-5)


def assert_like_words_are_near(vectors):
    groups = [NOUNS, VERBS, MOODS["good"] + MOODS["bad"]]
    kinds = np.repeat(range(3), list(map(len, groups)))
    rows = np.array([vectors[word] / np.linalg.norm(vectors[word]) for group in groups for word in group])
    assert (kinds[(rows @ rows.T - 2 * np.eye(len(rows))).argmax(1)] == kinds).all()


def test_glove_learns_which_words_are_alike(tmp_path):
    rng, topics = random.Random(0), [NOUNS, VERBS, MOODS["good"] + MOODS["bad"]]
    corpus = Corpus(tmp_path, [" ".join(rng.choices(topic * 9 + NOUNS + VERBS, k=50)) for topic in topics * 50])
    fitting = corpus.fitting({"family": "glove", "width": 16}, steps=300)
    parts = enumerate(corpus.shuffle(pairs.co_occurrences, 5, 0))
    stored = [glove.store_counts(each, f"{tmp_path}/counts/{number}", 0) for number, each in parts]
    glove.fit(replace(fitting, placement=Placement()), stored, lambda done, total: None)
    assert_like_words_are_near(dict(zip(*word_vectors(pfm_core.load(fitting.folder)), strict=True)))


def test_a_step_of_glove_goes_down_the_papers_loss():
    vectors = torch.randn(2, 5, generator=torch.Generator().manual_seed(0), requires_grad=True)
    biases = torch.tensor([0.3, -0.1], requires_grad=True)
    loss = 0.5 * (20 / 100) ** 0.75 * (vectors[0] @ vectors[1] + biases.sum() - math.log(20)) ** 2
    loss.backward()
    ours = vectors.detach().numpy().copy(), np.full((2, 5), 4, np.float32), np.array([[0.3, 4], [-0.1, 4]], np.float32)
    pair = np.array([0], np.int32), np.array([1], np.int32), np.array([20], np.float32)
    assert glove._learn(*pair, *ours, 0.05, 100.0) == (pytest.approx(loss.item()), 1)
    np.testing.assert_allclose(ours[0], (vectors - 0.05 * vectors.grad / 2).detach(), atol=1e-6)
    np.testing.assert_allclose(ours[2][:, 0], (biases - biases.grad / 2).detach(), atol=1e-6)


@pytest.mark.parametrize("kind", ["skip-gram", "cbow"])
def test_word2vec_learns_which_words_are_alike_and_finds_phrases(made_up, kind):
    vectors = made_up.word2vec({"kind": kind, "window": 2})
    assert_like_words_are_near(vectors)
    assert [word for word in vectors if "_" in word] == ["kuala_lumpur"]


@pytest.mark.parametrize("cbow", [False, True])
def test_word2vecs_steps_equal_the_papers(cbow):
    rng = np.random.default_rng(0)
    words, reaches, noise = (
        np.array([-1, 0, 1, 2, 3, -1, 4, -1, 5, 0, -1], np.int32),
        rng.integers(1, 3, 11),
        rng.integers(6, size=99),
    )
    inputs, outputs = rng.normal(size=(2, 6, 5)).astype(np.float32)
    found, drawn = (inputs.copy(), outputs.copy()), iter(noise[2:])
    word2vec._learn(words, reaches, noise.astype(np.int32), 2, *found, 0.1, cbow)
    for text in ([1, 2, 3, 4], [8, 9]):
        for at in text:
            near = [words[other] for other in text if 0 < abs(other - at) <= reaches[at]]
            for context in [near] if cbow else [[word] for word in near]:
                hidden, slope = inputs[context].mean(0), 0
                for target, label in [(words[at], 1), (next(drawn), 0), (next(drawn), 0)]:
                    step = 0.1 * (label - 1 / (1 + np.exp(-hidden @ outputs[target]))) * (label or target != words[at])
                    slope = slope + step * outputs[target]
                    outputs[target] += step * hidden
                inputs[context] += slope
    np.testing.assert_allclose(found, (inputs, outputs), atol=1e-5)


def test_subsampling_and_noise_follow_the_papers_formulas(tmp_path, monkeypatch):
    texts, seen = [" ".join(random.Random(0).choices("abc", [80, 15, 5], k=38_400))] * 2, []
    monkeypatch.setattr(word2vec, "_learn", lambda words, reaches, noise, *rest: seen.append((words, noise)) or (1, 1))
    Corpus(tmp_path, texts).word2vec({"subsample": 0.01})
    shares, words = np.array([0.8, 0.15, 0.05]), np.concatenate([words[words >= 0] for words, _ in seen])
    assert np.bincount(words)[4:] / 38_400 == pytest.approx(np.sqrt(0.01 * shares) + 0.01, rel=0.08)
    assert np.bincount(seen[0][1])[4:] / len(seen[0][1]) == pytest.approx(shares**0.75 / sum(shares**0.75), rel=0.03)


def test_word2vec_resumes_exactly_and_names_a_divergence(made_up):
    def interrupt(done, total):
        if done == 9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        made_up.word2vec({}, interrupt, name="again")
    steps = []
    np.testing.assert_equal(
        made_up.word2vec({}, lambda done, total: steps.append(done), name="again"), made_up.word2vec({})
    )
    assert steps == [9, 10, 11, 12]
    with pytest.raises(Failure, match="Lower the learning_rate"):
        made_up.word2vec({}, rate=1e6, name="wild")

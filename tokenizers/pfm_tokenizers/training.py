"""Train a tokenizer of any kind. The same texts give the same tokenizer."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from pfm_tokenizers import pieces, wordwise
from pfm_tokenizers.specials import SPECIALS
from pfm_tokenizers.tokenizer import Tokenizer

# A word may have apostrophes and hyphens in it, and a number separators. Any other mark is a word of its own.
_WORD = r"\d+(?:[.,]\d+)+|\w+(?:['’-]\w+)*|[^\w\s\p{Cc}]"
_ALPHABET = 1000  # WordPiece's characters, at most


def train_tokenizer(
    texts: Iterable[str],
    vocab_size: int,
    kind: str = "bpe",
    specials: str = "gpt",
    lowercase: bool = False,
    min_count: int = 1,
) -> Tokenizer:
    """Of `vocab_size` tokens, or fewer if `texts` holds no more to learn.

    Only `wordpiece` and `word` can `lowercase`, and only `word` has a `min_count`.
    """
    tradition = SPECIALS[specials]
    arguments = (list(texts), vocab_size, tradition.tokens, tradition.roles["unk_token"])
    native = {
        "bpe": lambda: pieces.learn_bpe(*arguments),
        "unigram": lambda: pieces.learn_unigram(*arguments),
        "byte-bpe": lambda: _learn_byte_bpe(*arguments),
        "wordpiece": lambda: _learn_wordpiece(*arguments, lowercase),
        "word": lambda: _learn_words(*arguments, lowercase, min_count),
    }[kind]()

    # What stands for a word takes the place of the space before it too.
    blanks = {tradition.roles.get("mask_token"), *tradition.tokens[len(set(tradition.roles.values())) :]}
    native.add_special_tokens([tokenizers.AddedToken(each, lstrip=each in blanks) for each in tradition.tokens])
    if tradition.single:
        ids = [(token, index) for index, token in enumerate(tradition.tokens) if token in tradition.pair]
        native.post_processor = processors.TemplateProcessing(tradition.single, tradition.pair, ids)
    config = {"clean_up_tokenization_spaces": False, "model_input_names": ["input_ids", "attention_mask"]}
    return Tokenizer(native.to_str(), {**tradition.roles, **tradition.config, **config, "pfm_kind": kind})


def _learn_byte_bpe(texts: Sequence[str], size: int, specials: list[str], unknown: str) -> tokenizers.Tokenizer:
    """GPT-2's (Radford et al., 2019)."""
    native = tokenizers.Tokenizer(models.BPE())
    native.pre_tokenizer, native.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    options: dict[str, Any] = {"special_tokens": specials, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    learner = tokenizers.Tokenizer.from_str(native.to_str())
    learner.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    native.model = learner.model
    return native


def _learn_wordpiece(
    texts: Sequence[str], size: int, specials: list[str], unknown: str, lowercase: bool
) -> tokenizers.Tokenizer:
    """BERT's: the longest known piece first."""
    native = tokenizers.Tokenizer(models.WordPiece(unk_token=unknown))
    native.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    native.pre_tokenizer, native.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=False)
    characters: Counter[str] = Counter()
    for word, count in _count_words(native, texts).items():
        for character in word:
            characters[character] += count
    alphabet = _commonest(characters, min(_ALPHABET, (size - len(specials)) // 3))
    # The trainer would number these in the order of a hash table, and break ties by those numbers.
    inside = [f"##{character}" for character in alphabet]
    options: dict[str, Any] = {
        "special_tokens": specials + inside,
        "initial_alphabet": alphabet,
        "limit_alphabet": len(alphabet),
    }
    learner = tokenizers.Tokenizer.from_str(native.to_str())
    learner.train_from_iterator(texts, trainers.WordPieceTrainer(vocab_size=size, show_progress=False, **options))
    native.model = learner.model
    return native


def _learn_words(
    texts: Sequence[str], size: int, specials: list[str], unknown: str, lowercase: bool, min_count: int
) -> tokenizers.Tokenizer:
    native = tokenizers.Tokenizer(models.WordLevel())
    native.normalizer = normalizers.Sequence([normalizers.NFC(), *[normalizers.Lowercase()] * lowercase])
    native.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(_WORD), "removed", invert=True)
    counts = Counter({word: count for word, count in _count_words(native, texts).items() if count >= min_count})
    words = specials + _commonest(counts, size - len(specials))
    native.model = models.WordLevel({word: index for index, word in enumerate(words)}, unknown)
    return native


def _count_words(native: tokenizers.Tokenizer, texts: Sequence[str]) -> Counter[str]:
    stretches, _ = wordwise.split(pa.array(texts, pa.large_string()))
    counts: Counter[str] = Counter()
    normalise, cut = native.normalizer.normalize_str, native.pre_tokenizer.pre_tokenize_str
    for stretch, count in zip(stretches.dictionary.to_pylist(), np.bincount(stretches.indices).tolist(), strict=True):
        for word, _ in cut(normalise(stretch)):
            counts[word] += count
    return counts


def _commonest(counts: Counter[str], limit: int) -> list[str]:
    return sorted(counts, key=lambda entry: (-counts[entry], entry))[:limit]

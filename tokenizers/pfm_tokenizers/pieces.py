"""Learn lossless BPE and unigram tokenizers with SentencePiece."""

import io
from collections.abc import Iterable, Iterator

import numpy as np
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from pfm_tokenizers.tokenizer import WORD

# Unigram finds any entry of its vocabulary in a text, so a word ends where a special token's name could begin.
_UNIGRAM_WORD = r" *[^ <\[]*[<\[]| *[^ <\[]+| +"
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_THEIRS = 3  # special tokens of SentencePiece's own, which we replace
_THREADS = 8  # on any machine, as the rounding of unigram's sums depends on it
_COVERAGE = 0.9999  # characters rarer than this are spelt in bytes
_SENTENCE = 4096  # characters; SentencePiece silently skips a sentence past its limit
_BARRIER = "\t"  # SentencePiece learns no piece that holds a tab,
_TAB = "\x1f"  # so real tabs train under this stand-in
_UNLEARNABLE = "\0▁▅" + _TAB  # characters to which SentencePiece, or the line above, gives a meaning


def learn_bpe(texts: Iterable[str], size: int, specials: list[str], unknown: str) -> tokenizers.Tokenizer:
    """SentencePiece joins whichever neighbours form the earliest piece, which we spell out as merges."""
    learnt = _learn("bpe", texts, size - len(specials))
    merges = [
        (piece[:cut], piece[cut:])
        for piece in learnt
        for cut in range(1, len(piece))
        if piece[:cut] in learnt and piece[cut:] in learnt
    ]
    vocabulary = {piece: index for index, piece in enumerate([*specials, *_BYTES, *learnt])}
    return _assemble(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True), WORD)


def learn_unigram(texts: Iterable[str], size: int, specials: list[str], unknown: str) -> tokenizers.Tokenizer:
    """Kudo, 2018."""
    scores = dict.fromkeys([*specials, *_BYTES], 0.0) | _learn("unigram", texts, size - len(specials))
    return _assemble(models.Unigram(list(scores.items()), specials.index(unknown), True), _UNIGRAM_WORD)


def _learn(kind: str, texts: Iterable[str], size: int) -> dict[str, float]:
    """Pieces and their scores. With a token for each byte, there are at most `size`."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=_sentences(texts, alphabet_size=(size - len(_BYTES)) * 3 // 4),
        model_writer=model,
        model_type=kind,
        vocab_size=size + _THEIRS,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        max_sentence_length=4 * _SENTENCE,
        num_threads=_THREADS,
        minloglevel=2,
    )
    learnt = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    # Tokens hold real spaces instead of SentencePiece's U+2581. Nothing is then normalised, so a literal
    # U+2581 is spelt in bytes like any rare character, and every text decodes to itself.
    return {
        learnt.id_to_piece(index).replace("▁", " ").replace(_TAB, "\t"): learnt.get_score(index)
        for index in range(_THEIRS + len(_BYTES), learnt.get_piece_size())
    }


def _sentences(texts: Iterable[str], alphabet_size: int) -> Iterator[str]:
    """The texts in short stretches, with a barrier for each character that gets no token of its own."""
    codes = np.frombuffer("\0".join(texts).encode("utf-32-le"), np.uint32)
    counts = np.bincount(codes, minlength=0x110000)
    counts[[ord(character) for character in _UNLEARNABLE]] = 0
    commonest = np.argsort(-counts, kind="stable")[:alphabet_size]
    alphabet = commonest[: np.searchsorted(counts[commonest].cumsum(), _COVERAGE * counts.sum()) + 1]

    spelling = np.full(len(counts), ord(_BARRIER), np.uint32)
    spelling[alphabet] = np.where(alphabet == ord("\t"), ord(_TAB), alphabet)
    for start in range(0, len(codes), _SENTENCE):
        yield spelling[codes[start : start + _SENTENCE]].tobytes().decode("utf-32-le")


def _assemble(model: models.Model, word: str) -> tokenizers.Tokenizer:
    native = tokenizers.Tokenizer(model)
    native.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(word), "isolated")
    native.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return native

"""Train a lossless BPE tokenizer with SentencePiece."""

import io
import os
from collections.abc import Iterable, Iterator

import numpy as np
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from pfm_tokenizers.tokenizer import WORD, Tokenizer

UNKNOWN, END, PAD = "<|unk|>", "<|endoftext|>", "<|pad|>"
RESERVED = 3 + 256  # those three, and a token for each byte

_COVERAGE = 0.9999  # characters rarer than this are spelt in bytes
_SENTENCE = 4096  # characters; SentencePiece silently skips a sentence past its limit
_BARRIER = "\t"  # SentencePiece learns no piece that holds a tab,
_TAB = "\x1f"  # so real tabs train under this stand-in
_UNLEARNABLE = "\0▁▅" + _TAB  # characters to which SentencePiece, or the line above, gives a meaning


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A tokenizer of `vocab_size` tokens, or fewer if `texts` holds no more to learn."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=_sentences(texts, alphabet_size=(vocab_size - RESERVED) * 3 // 4),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        max_sentence_length=4 * _SENTENCE,
        unk_id=0,
        unk_piece=UNKNOWN,
        bos_id=-1,
        eos_id=1,
        eos_piece=END,
        pad_id=2,
        pad_piece=PAD,
        num_threads=os.cpu_count(),
        minloglevel=2,
    )
    learnt = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = [learnt.id_to_piece(index) for index in range(learnt.get_piece_size())]
    # Tokens hold real spaces instead of SentencePiece's U+2581. Nothing is then normalised, so a literal
    # U+2581 is spelt in bytes like any rare character, and every text decodes to itself.
    return _assemble([piece.replace("▁", " ").replace(_TAB, "\t") for piece in pieces])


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


def _assemble(pieces: list[str]) -> Tokenizer:
    """SentencePiece joins whichever neighbours form the earliest piece; spell that out as merges."""
    learnt = set(pieces[RESERVED:])
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces[RESERVED:]
        for cut in range(1, len(piece))
        if piece[:cut] in learnt and piece[cut:] in learnt
    ]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    native = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token=UNKNOWN, byte_fallback=True))
    native.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(WORD), "isolated")
    native.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    native.add_special_tokens([UNKNOWN, END, PAD])
    config = {
        "unk_token": UNKNOWN,
        "eos_token": END,
        "pad_token": PAD,
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return Tokenizer(native.to_str(), config)

"""Train, load, encode and export tokenizers."""

from pfm_tokenizers.tokenizer import Tokenizer
from pfm_tokenizers.training import train_bpe

__all__ = ["Tokenizer", "train_bpe"]

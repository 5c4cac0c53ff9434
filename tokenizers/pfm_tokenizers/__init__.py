"""Train, load, encode and export tokenizers. Recipes read `specials`, so the heavy modules load on demand."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pfm_tokenizers.tokenizer import Tokenizer
    from pfm_tokenizers.training import train_tokenizer

__all__ = ["Tokenizer", "train_tokenizer"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{'tokenizer' if name == 'Tokenizer' else 'training'}"), name)

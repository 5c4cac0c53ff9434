"""Networks that read a few words or one, and the n-gram model in their guise."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pfm_core.counting.ngrams import NGrams
from pfm_core.devices import send
from pfm_core.models.architecture import Architecture
from pfm_core.models.layers import Dense
from pfm_core.models.model import Model
from pfm_tokenizers import Tokenizer


class FeedForward(Model):
    """Bengio et al., 2003: tanh of the embeddings of the last words, side by side."""

    def __init__(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        super().__init__(architecture, tokenizer)
        width, self.span = architecture.width, (architecture.order or 2) - 1
        self.embedding = nn.Embedding(architecture.vocab_size, width)
        inputs = [self.span * width] + [width] * (architecture.layers - 1)
        self.hidden = nn.Sequential(*(Dense(size, width, "tanh", True, None) for size in inputs))
        self.add_head(width)

    def states(self, ids: Tensor, positions: Tensor) -> Tensor:
        windows = F.pad(ids, (self.span - 1, 0)).unfold(1, self.span, 1)
        before_start = torch.arange(self.span - 1, -1, -1) > positions[..., None]
        windows = windows.masked_fill(send(before_start, ids.device), self.tokenizer.bos_id)
        states: Tensor = self.hidden(self.embedding(windows).flatten(2))
        return states


class WordVectors(Model):
    def __init__(self, architecture: Architecture, tokenizer: Tokenizer) -> None:
        super().__init__(architecture, tokenizer)
        self.embedding = nn.Embedding(architecture.vocab_size, architecture.width)
        self.add_head(architecture.width)

    def states(self, ids: Tensor, positions: Tensor) -> Tensor:
        states: Tensor = self.embedding(ids)
        return states


class Counted(Model):
    """Has counts instead of weights."""

    def __init__(self, architecture: Architecture, tokenizer: Tokenizer, grams: NGrams) -> None:
        super().__init__(architecture, tokenizer)
        self.grams = grams

    def forward(self, ids: Tensor) -> Tensor:
        """The log-probabilities of the next word, at each position."""
        rows = [[self.grams.following(row[: at + 1]) for at in range(len(row))] for row in ids.tolist()]
        return torch.from_numpy(np.array(rows))

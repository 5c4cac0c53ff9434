"""Score many texts with a model, packed and in batches."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from pfm_core.models.model import Model
from pfm_core.models.shallow import Counted
from pfm_core.shards.packing import Array, Rows, pack

Progress = Callable[[int, int], None]  # told how much is done, and of how much

_LOGITS = 1 << 22  # held at a time
_SEGMENTED = 16  # contexts in a window of Transformer-XL, whose cost grows only with the length


def quietly(done: int, total: int) -> None:
    """Report no progress."""


def batches(
    model: Model, inputs: Sequence[list[int]], targets: Sequence[list[int]], progress: Progress
) -> Iterator[Rows]:
    """Pass `inputs` longest first: they pack best."""
    start = 0
    while start < len(inputs):
        stop = start + max(1, batch_tokens(model) // len(inputs[start]))
        yield pack(inputs[start:stop], targets[start:stop])
        start = stop
        progress(min(stop, len(inputs)), len(inputs))


def batch_tokens(model: Model) -> int:
    return 2048 if model.device.type == "cpu" else 16384


def _logits(
    model: Model, inputs: Sequence[list[int]], targets: Sequence[list[int]], progress: Progress
) -> Iterator[tuple[Tensor, Tensor]]:
    """Logits and targets of all scored positions, in order."""
    positions = max(256, _LOGITS // model.head.out_features)
    for rows in batches(model, inputs, targets, progress):
        states, wanted = model.scored(rows)
        for some, theirs in zip(states.split(positions), wanted.split(positions), strict=True):
            yield model.head(some).float(), theirs


@torch.inference_mode()
def surprise(model: Model, texts: Sequence[str], progress: Progress = quietly) -> tuple[Array, int]:
    """Each text's negative log-likelihood in nats, and the number of tokens in all.

    Each text follows the start token, and is read in windows of the model's context that don't overlap.
    An n-gram model has no windows, and as is the custom there, it also scores the end token.
    """
    encoded = model.tokenizer.encode_column(pa.array(texts, pa.large_string()))
    if isinstance(model, Counted):
        return model.grams.surprise(encoded), len(encoded.values) + len(texts)
    windows = []
    context = model.architecture.context * (_SEGMENTED if model.architecture.network == "segment-memory" else 1)
    for text, ids in enumerate(encoded.to_pylist()):
        ids = [model.tokenizer.bos_id, *ids]
        windows += [(ids[start : start + context + 1], text) for start in range(0, len(ids) - 1, context)]
    windows.sort(key=lambda window: -len(window[0]))
    inputs, targets = [ids[:-1] for ids, _ in windows], [ids[1:] for ids, _ in windows]
    owners = np.repeat([text for _, text in windows], list(map(len, inputs)))  # of each position
    nats, done = np.zeros(len(texts)), 0
    for logits, wanted in _logits(model, inputs, targets, progress):
        losses = F.cross_entropy(logits, wanted, reduction="none").cpu().numpy()
        np.add.at(nats, owners[done : (done := done + len(losses))], losses)
    return nats, done


def spelling(model: Model, texts: Sequence[str]) -> Array:
    return np.array(list(map(model.tokenizer.spelling_nats, texts)))


@torch.inference_mode()
def classify(model: Model, texts: Sequence[str], progress: Progress = quietly) -> list[str]:
    """A classifier's label for each text, of which it reads as much as fits its context."""
    inputs = model.inputs(texts)
    order = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
    labels = [""] * len(inputs)
    # Each text's target is its own index, which says whose logits come back.
    for logits, indices in _logits(model, [inputs[index] for index in order], [[index] for index in order], progress):
        for index, best in zip(indices.tolist(), logits.argmax(-1).tolist(), strict=True):
            labels[index] = model.architecture.labels[best]
    return labels

"""Run a model over many texts, packed and in batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from pfm_core.inference.prefixes import walk
from pfm_core.models.model import Model
from pfm_core.models.shallow import Counted
from pfm_core.models.transformer import Transformer
from pfm_core.shards.packing import Array, Reading, Rows, in_line, pack

Progress = Callable[[int, int], None]  # told how much is done, and of how much

_LOGITS = 1 << 22  # held at a time


def quietly(done: int, total: int) -> None:
    """Report no progress."""


def batch_tokens(model: Model) -> int:
    return 2048 if model.device.type == "cpu" else 16384


def batches(model: Model, readings: Sequence[Reading], progress: Progress) -> Iterator[tuple[list[int], Rows]]:
    """Readings of like length together, with their indices."""
    order, start = sorted(range(len(readings)), key=lambda index: -len(readings[index])), 0
    while start < len(order):
        chosen = order[start : start + max(1, batch_tokens(model) // len(readings[order[start]]))]
        yield chosen, pack([readings[index] for index in chosen])
        progress(start := start + len(chosen), len(order))


def _by_reading(readings: Sequence[Reading], parts: Iterator[tuple[list[int], Array]]) -> list[Array]:
    found: dict[int, Array] = {}
    for chosen, values in parts:
        found |= zip(chosen, np.split(values, np.cumsum([readings[index].scored for index in chosen])), strict=False)
    return [found[index] for index in range(len(readings))]


@torch.no_grad()
def head_logits(model: Model, readings: Sequence[Reading], progress: Progress = quietly) -> list[Array]:
    """For each reading, [targets, labels] from a task's head."""
    parts = (
        (chosen, model.head(model.scored(rows)[0]).float().cpu().numpy()[rows.in_order()])
        for chosen, rows in batches(model, readings, progress)
    )
    return _by_reading(readings, parts)


@torch.no_grad()
def likelihoods(
    model: Model, readings: Sequence[Reading], progress: Progress = quietly, alike: bool = False
) -> list[Array]:
    """For each reading, [targets, 2]: a target's log-probability, and that of the likeliest token in its place.

    If many begin `alike`, a decoder reads what they share once.
    """

    def packed() -> Iterator[tuple[list[int], Array]]:
        for chosen, rows in batches(model, readings, progress):
            states, targets = model.scored(rows)
            yield chosen, _log_chances(model, states, np.arange(len(states)), targets)[rows.in_order()]

    def shared(decoder: Transformer, done: int = 0) -> Iterator[tuple[list[int], Array]]:
        for branches in walk(decoder, [each.ids for each in readings]):
            chosen = list(branches.paths)
            slots = [path[len(path) - len(readings[index].targets) :] for index, path in branches.paths.items()]
            distinct, which = np.unique(np.concatenate(slots), return_inverse=True)
            targets = model.tensor(np.concatenate([readings[index].targets for index in chosen]))
            yield chosen, _log_chances(model, branches.states[model.tensor(distinct)], which, targets)
            progress(done := done + len(chosen), len(readings))

    return _by_reading(readings, shared(model) if alike and readings and type(model) is Transformer else packed())


@torch.no_grad()
def token_scores(
    model: Model,
    groups: Sequence[Sequence[Reading]],
    progress: Progress = quietly,
    more: Callable[[Tensor], Tensor] | None = None,
) -> list[Array]:
    """For each reading, [targets, 1]: their log-probabilities. Beside those, any `more` columns made from the states.

    A plain decoder reads the prompt of a group's readings once.
    """
    found, done = list[Array](), 0
    sizes = np.cumsum([sum(map(len, group)) for group in groups]) // batch_tokens(model)
    for _, numbered in itertools.groupby(enumerate(groups), lambda each: sizes[each[0]]):
        rows = in_line(some := [group for _, group in numbered])
        states, targets = model.scored(rows)
        columns = [model.head(states, targets, each=True)[:, None], *([more(states).float()] if more else [])]
        bounds = np.cumsum([reading.scored for group in some for reading in group])
        found += np.split(torch.cat(columns, 1).cpu().numpy(), bounds[:-1])
        progress(done := done + len(some), len(groups))
    return found


def _log_chances(model: Model, states: Tensor, which: Array, targets: Tensor) -> Array:
    """`which` names the state of each target."""
    size, found = max(256, _LOGITS // model.head.out_features), states.new_zeros(len(which), 2, dtype=torch.float32)
    for start in range(0, len(states), size):
        logs = model.head(states[start : start + size]).float().log_softmax(-1)
        ours = np.flatnonzero((start <= which) & (which < start + size))
        places, rows = model.tensor(ours), model.tensor(which[ours] - start)
        found[places] = torch.stack([logs[rows, targets[places]], logs.amax(-1)[rows]], 1)
    return found.cpu().numpy()


def windows(model: Model, ids: Sequence[int], stride: int | None) -> list[Reading]:
    """A text after the start token. Each later window scores `stride` more tokens, by default a whole context."""
    context, text = model.architecture.window_of_text, [model.tokenizer.bos_id, *ids]
    step = min(stride or context, context)
    stops = [*range(context, len(ids), step), len(ids)] * bool(ids)
    return [
        Reading(text[max(0, stop - context) if stride else scored : stop], text[scored + 1 : stop + 1])
        for scored, stop in zip([0, *stops], stops, strict=False)
    ]


def token_nats(
    model: Model, texts: Sequence[str], progress: Progress = quietly, stride: int | None = None
) -> list[Array]:
    """Each token's negative log-likelihood. As is the custom for n-gram models, they also score the end token."""
    encoded = model.tokenizer.encode_column(pa.array(texts, pa.large_string()))
    if isinstance(model, Counted):
        nats, bounds = model.grams.token_surprise(encoded)
        return [each[1:] for each in np.split(nats, bounds[1:-1])][: len(texts)]
    cut = [windows(model, ids, stride) for ids in encoded.to_pylist()]
    found = iter(likelihoods(model, [window for each in cut for window in each], progress))
    return [-np.concatenate([np.zeros(0), *(next(found)[:, 0] for _ in each)]) for each in cut]


def surprise(model: Model, texts: Sequence[str], progress: Progress = quietly) -> tuple[Array, int]:
    """Each text's nats, in windows that don't overlap, and the number of tokens in all."""
    nats = token_nats(model, texts, progress)
    return np.array([each.sum() for each in nats]), sum(map(len, nats))


def spelling(model: Model, texts: Sequence[str]) -> Array:
    return np.array(list(map(model.tokenizer.spelling_nats, texts)))

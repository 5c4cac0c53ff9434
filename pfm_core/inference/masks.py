"""What a masked or permutation language model predicts in the gaps of a text."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from pfm_core.errors import Mistake
from pfm_core.inference.generation import generate, prompt_ids
from pfm_core.inference.scoring import Progress, batch_tokens, quietly
from pfm_core.models.model import Model
from pfm_core.shards.packing import IGNORE, Array, Rows
from pfm_tokenizers.specials import sentinel

_GAP = re.compile(r"\[MASK\]|<mask>|<extra_id_\d+>", re.IGNORECASE)


def _logits(model: Model, ids: Array, hidden: Array) -> Tensor:
    """At each `hidden` place, for texts of one length."""
    rows = replace(Rows.of(np.where(hidden, model.tokenizer.mask_id or 0, ids)), targets=np.where(hidden, ids, IGNORE))
    logits: Tensor = model.head(model.scored(replace(rows, extras={"order": hidden.astype(int)}))[0])
    return logits.float()


@torch.inference_mode()
def pseudo_surprise(
    model: Model, texts: Sequence[str], progress: Progress = quietly, stride: int | None = None
) -> tuple[Array, int]:
    """Each text's nats if each token in turn is hidden (Salazar et al., 2020), and the number of tokens in all.

    With a `stride`, tokens that far apart are hidden together, so that it takes only as many readings.
    """
    tokenizer, context = model.tokenizer, model.architecture.context
    room, first = context - len(tokenizer.frames[0]), sum(each.place == 0 for each in tokenizer.frames[0])
    encoded, by_length = tokenizer.encode_column(pa.array(texts, pa.large_string())), defaultdict(list)
    for text, ids in enumerate(encoded.to_pylist()):
        for window in (ids[start : start + room] for start in range(0, len(ids), room)):
            by_length[len(window)].append([text, *tokenizer.framed(window, context)])

    nats, done = np.zeros(len(texts)), 0
    for length, listed in by_length.items():
        windows, readings = np.array(listed), min(length, stride or length)
        places, size = np.arange(windows.shape[1] - 1) - first, max(1, batch_tokens(model) // windows.shape[1])
        for start in range(0, readings * len(windows), size):
            which, turns = np.divmod(np.arange(start, min(start + size, readings * len(windows))), readings)
            ids, hidden = windows[which, 1:], (places % readings == turns[:, None]) & (places >= 0) & (places < length)
            losses = F.cross_entropy(_logits(model, ids, hidden), model.tensor(ids[hidden]), reduction="none")
            np.add.at(nats, np.repeat(windows[which, 0], hidden.sum(1)), losses.cpu().numpy())
            progress(done := done + len(losses), len(encoded.values))
    return nats, done


@torch.inference_mode()
def fill(model: Model, text: str, top_k: int = 5) -> dict[str, Any]:
    """The `text` with its gaps filled, and for each of the `masks` the likeliest tokens, unless a decoder writes it."""
    own, tokenizer = model.architecture, model.tokenizer
    if own.output not in ("masked", "permuted", "sequence"):
        raise Mistake(f"This {own.family} is {own.description}, which fills no masks.")
    if len(parts := _GAP.split(text)) < 2:
        raise Mistake("The text has no gap. Put [MASK] or <mask> where a word is missing.")
    if own.output == "sequence" and tokenizer.sentinels:
        written = generate(model, _between(parts, [sentinel(n) for n in range(len(parts) - 1)]), 16 * len(parts), 0)
        spans = [span.strip() for span in _GAP.split(written)[1:]] + [""] * len(parts)
        return {"text": _between(parts, spans), "masks": []}
    masked = _between(parts, [tokenizer.tokens[tokenizer.mask_id or 0]] * len(parts))
    if own.output == "sequence":
        return {"text": generate(model, masked, own.context, 0), "masks": []}

    ids = np.array([prompt_ids(model, masked)])
    logits = _logits(model, ids, ids == tokenizer.mask_id)
    best = logits.softmax(-1)[:, : tokenizer.vocab_size].topk(min(top_k, tokenizer.vocab_size))
    masks = [
        [
            {"token": tokenizer.spellings[token].strip(), "probability": chance}
            for chance, token in zip(*pair, strict=True)
        ]
        for pair in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]
    return {"text": _between(parts, [str(guesses[0]["token"]) for guesses in masks]), "masks": masks}


def _between(parts: Sequence[str], fillings: Sequence[str]) -> str:
    return "".join(part + filling for part, filling in zip(parts[:-1], fillings, strict=False)) + parts[-1]

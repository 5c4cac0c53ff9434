"""A model's vectors for words and for texts."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from pfm_core.errors import Mistake
from pfm_core.inference.scoring import Progress, batches, quietly
from pfm_core.models.elmo import Elmo
from pfm_core.models.encoder_decoder import EncoderDecoder
from pfm_core.models.model import Model
from pfm_core.models.shallow import Counted
from pfm_core.shards.packing import Array, Reading

_WORDS_AT_ONCE = 2048


def _refuse_counts(model: Model) -> None:
    if isinstance(model, Counted):
        raise Mistake("An n-gram model has counts, but no vectors.")


@torch.inference_mode()
def word_vectors(model: Model) -> tuple[list[str], Array]:
    """The input embeddings of the tokens that stand after a space, in the order of their ids."""
    _refuse_counts(model)
    tokenizer, ids = model.tokenizer, dict[str, int]()
    for index, spelling in enumerate(tokenizer.spellings):
        if re.fullmatch(r" [^\s\ufffd]+", spelling) and spelling[1:] not in tokenizer.specials:
            ids.setdefault(spelling[1:], index)
    chosen = np.array(list(ids.values()), int)
    embed = model.word_vectors if isinstance(model, Elmo) else lambda some: model.embedding(model.tensor(some))
    vectors = [embed(some).cpu() for some in np.array_split(chosen, len(chosen) // _WORDS_AT_ONCE + 1)]
    return list(ids), torch.cat(vectors).numpy()


@torch.inference_mode()
def text_vectors(model: Model, texts: Sequence[str], progress: Progress = quietly) -> Array:
    """The mean of each text's final states, as far as it fits the context. In an encoder-decoder, the encoder's."""
    _refuse_counts(model)
    reader = model.encoder if isinstance(model, EncoderDecoder) else model
    readings, found = [Reading(ids, [0]) for ids in model.inputs(texts)], dict[int, Array]()
    for chosen, rows in batches(model, readings, progress):
        found |= zip(
            chosen, reader.pool(reader.read(rows), rows, "mean")[0].cpu().numpy()[rows.in_order()], strict=True
        )
    return np.stack([found[index] for index in range(len(texts))])

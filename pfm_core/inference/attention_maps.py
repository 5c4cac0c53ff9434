"""Where each head looks while a model reads a text."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pfm_core.errors import Mistake
from pfm_core.models.encoder_decoder import EncoderDecoder
from pfm_core.models.model import Model
from pfm_core.shards.packing import Array, Rows

MAX_TOKENS = 128


class _Recording(TorchFunctionMode):
    """Attends a second time, to values that are one-hot, which gives the weights."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: list[Tensor] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if function is F.scaled_dot_product_attention:
            query, key, _, mask = arguments
            one_hot = torch.eye(key.shape[2]).expand(*key.shape[:3], -1)
            self.weights.append(function(query, key, one_hot, mask, **options))
        return function(*arguments, **options or {})


@torch.inference_mode()
def attention_maps(model: Model, text: str) -> tuple[list[str], Array]:
    """The tokens, and [layers, heads, from, to] for a model on the CPU. Of an encoder-decoder, the encoder's."""
    own, tokenizer = model.architecture, model.tokenizer
    if not own.attends:
        raise Mistake(f"{own.family} has no attention.")
    if len(ids := tokenizer.encode_prompt(text)) > (limit := min(MAX_TOKENS, own.context)):
        raise Mistake(f"The text has {len(ids)} tokens, and the most that can be drawn is {limit}. Shorten it.")
    with _Recording() as recording:
        (model.encoder if isinstance(model, EncoderDecoder) else model).read(Rows.of(np.array([ids])))

    weights = torch.stack(recording.weights)  # [layers, segments, heads, queries, keys]
    if own.network == "segment-memory":  # each segment's keys begin with the segment before it
        size, count = weights.shape[3], weights.shape[1]
        shifted = [F.pad(weights[:, n], (n * size, (count - n) * size))[..., size:] for n in range(count)]
        weights = torch.cat(shifted, 2)[:, None]
    tokens = [tokenizer.spellings[index].strip() or repr(tokenizer.spellings[index]) for index in ids]
    return tokens, weights[:, 0, :, : len(ids), : len(ids)].numpy()

"""Continue prompts, many at a time."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from pfm_core.errors import Mistake
from pfm_core.inference import beams
from pfm_core.inference.readers import Reader
from pfm_core.inference.scoring import Progress, quietly
from pfm_core.models.model import Model
from pfm_core.shards.packing import Array

_BATCH = {"cpu": (64, 2 << 30), "cuda": (512, 16 << 30)}  # the most texts, and bytes of their keys and values
_STOP_MARGIN = 4  # tokens to decode beyond a stop string's bytes, which may begin within a character


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 100
    temperature: float = 0  # 0 is greedy
    top_k: int = 50  # 0 is all
    top_p: float = 1  # the least share of their chances that the tokens to choose from have together
    stop: Sequence[str] = ()
    seed: int = 0
    beams: int = 1  # with more, an encoder-decoder searches for the likeliest text


def generate(model: Model, prompt: str, max_tokens: int = 100, temperature: float = 0.8, **more: Any) -> str:
    """The text that follows `prompt`, or an encoder-decoder's answer to it. `more` is of `Sampling`."""
    own, sampling = model.architecture, Sampling(max_tokens, temperature, **more)
    if own.output not in ("next", "sequence"):
        advice = " `pfm fill` shows what it predicts." * (own.output in ("masked", "permuted"))
        raise Mistake(f"This {own.family} is {own.description}, which generates no text.{advice}")
    [new] = sample(model, [ids := prompt_ids(model, prompt)], sampling)
    return text_of(model, ids, new, sampling.stop)


def prompt_ids(model: Model, prompt: str) -> list[int]:
    ids = model.tokenizer.encode_prompt(prompt)
    if len(ids) > (context := model.architecture.context):
        raise Mistake(f"The text has {len(ids)} tokens, but the model reads at most {context}. Shorten it.")
    return ids


def text_of(model: Model, prompt: Sequence[int], new: Sequence[int], stop: Sequence[str] = ()) -> str:
    """What was written, without its end token, and up to any `stop` string."""
    tokenizer = model.tokenizer
    new = new[:-1] if has_ended(model, new, ()) else new
    if model.architecture.output == "sequence":
        text = tokenizer.decode([token for token in new if token not in (tokenizer.bos_id, tokenizer.pad_id)])
    else:  # some decoders drop a space at the start, so the new tokens can't be decoded alone
        text = tokenizer.decode([*prompt, *new])[len(tokenizer.decode(prompt)) :]
    return text[: min((text.index(each) for each in stop if each in text), default=None)]


def has_ended(model: Model, new: Sequence[int], stop: Sequence[str]) -> bool:
    """Whether the last token is an end token, or completes a `stop` string."""
    tokenizer = model.tokenizer
    if new and new[-1] in tokenizer.stop_ids:
        return True
    return any(each in tokenizer.decode(new[-len(each.encode()) - _STOP_MARGIN :]) for each in stop)


def sample(
    model: Model,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    progress: Progress = quietly,
    copies: int = 1,
    keys: Sequence[int] = (),
) -> list[list[int]]:
    """New ids with any end token, `copies` times for each prompt. None depends on what else is in the batch.

    A prompt's key seeds its samples, and is by default a hash of it.
    """
    results, done = [list[int]() for _ in range(len(prompts) * copies)], 0
    for index, new, is_whole in writing(model, prompts, sampling, copies, keys):
        if is_whole:
            results[index] = new
            progress(done := done + 1, len(results))
    return results


@torch.inference_mode()
def writing(
    model: Model, prompts: Sequence[Sequence[int]], sampling: Sampling, copies: int = 1, keys: Sequence[int] = ()
) -> Iterator[tuple[int, list[int], bool]]:
    """For each token of `sample`: its text's index, the new ids so far, and whether they are all."""
    own = model.architecture
    budget = min(sampling.max_tokens, own.context) if own.output == "sequence" else sampling.max_tokens
    texts = [prompt for prompt in prompts for _ in range(copies)]
    keys = keys or list(map(usual_key, prompts))
    for batch in _batches(model, texts, budget, sampling.beams):
        if sampling.beams > 1:
            found = beams.search(model, [texts[index] for index in batch], budget, sampling.beams)
            yield from zip(batch, found, itertools.repeat(True))
            continue
        reader = Reader.of(model, [texts[index] for index in batch], budget)
        chance = [np.random.default_rng([sampling.seed, keys[index // copies], index % copies]) for index in batch]
        written = {row: list[int]() for row in range(len(batch))}
        while written:
            logits = reader(written)[:, : model.tokenizer.text_size]
            tokens = _choose(logits, sampling, np.array([chance[row].random() for row in written]))
            for (row, new), token in zip(list(written.items()), tokens, strict=True):
                new.append(token)
                if len(new) == budget or has_ended(model, new, sampling.stop):
                    del written[row]
                yield batch[row], new, row not in written


def usual_key(prompt: Sequence[int]) -> int:
    return xxhash.xxh64_intdigest(str(list(prompt)).encode())


def _batches(model: Model, texts: Sequence[Sequence[int]], budget: int, rows_each: int) -> Iterator[list[int]]:
    own, (most, room) = model.architecture, _BATCH["cpu" if not model.architecture.is_neural else model.device.type]
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    while order:
        per_text = 8 * own.layers * own.kv_heads * own.head_width * (len(texts[order[0]]) + min(budget, own.context))
        size = max(1, min(most, room // per_text) // rows_each)
        yield order[:size]
        del order[:size]


def _choose(logits: Tensor, sampling: Sampling, chance: Array) -> list[int]:
    """Given a number from 0 to 1 for each row."""
    if not sampling.temperature:  # numpy's is vectorised, which on a CPU torch's is not
        return list((logits.float().numpy() if logits.is_cpu else logits).argmax(-1).tolist())
    tokens = None
    if sampling.top_k or sampling.top_p < 1:
        logits, tokens = logits.topk(min(sampling.top_k or logits.shape[1], logits.shape[1]))
    scaled = (logits.float() - logits.amax(-1, keepdim=True)) / max(sampling.temperature, 1e-30)
    below = scaled.softmax(-1).cumsum(-1)
    last = (below[:, :-1] < sampling.top_p * below[:, -1:]).sum(1, keepdim=True)
    drawn = below.gather(1, last) * torch.from_numpy(chance).to(below)[:, None]
    places = torch.searchsorted(below, drawn, right=True).minimum(last)
    return (places if tokens is None else tokens.gather(1, places))[:, 0].tolist()

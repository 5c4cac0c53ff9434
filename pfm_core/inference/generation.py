"""Continue prompts, many at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import xxhash
from torch import Tensor

from pfm_core.errors import Mistake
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
    top_k: int = 50
    stop: Sequence[str] = ()
    seed: int = 0


def generate(
    model: Model, prompt: str, max_tokens: int = 100, temperature: float = 0.8, top_k: int = 50, seed: int = 0
) -> str:
    """The text that follows `prompt`, or an encoder-decoder's answer to it. A temperature of 0 is greedy."""
    own = model.architecture
    if own.output not in ("next", "sequence"):
        advice = " `pfm fill` shows what it predicts." * (own.output in ("masked", "permuted"))
        raise Mistake(f"This {own.family} is {own.description}, which generates no text.{advice}")
    [new] = sample(model, [ids := prompt_ids(model, prompt)], Sampling(max_tokens, temperature, top_k, (), seed))
    return text_of(model, ids, new)


def prompt_ids(model: Model, prompt: str) -> list[int]:
    ids = model.tokenizer.encode_prompt(prompt)
    if len(ids) > (context := model.architecture.context):
        raise Mistake(f"The text has {len(ids)} tokens, but the model reads at most {context}. Shorten it.")
    return ids


def text_of(model: Model, prompt: Sequence[int], new: Sequence[int], stop: Sequence[str] = ()) -> str:
    """What was written, up to any `stop` string."""
    tokenizer = model.tokenizer
    if model.architecture.output == "sequence":
        text = tokenizer.decode([token for token in new if token not in (tokenizer.bos_id, tokenizer.pad_id)])
    else:  # some decoders drop a space at the start, so the new tokens can't be decoded alone
        text = tokenizer.decode([*prompt, *new])[len(tokenizer.decode(prompt)) :]
    return text[: min((text.index(each) for each in stop if each in text), default=None)]


@torch.inference_mode()
def sample(
    model: Model, prompts: Sequence[Sequence[int]], sampling: Sampling, progress: Progress = quietly, copies: int = 1
) -> list[list[int]]:
    """New ids up to the end token, `copies` times for each prompt. None depends on what else is in the batch."""
    if model.architecture.output == "sequence":
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, model.architecture.context))
    texts, done = [prompt for prompt in prompts for _ in range(copies)], 0
    results: list[list[int]] = [[] for _ in texts]
    for batch in _batches(model, texts, sampling.max_tokens):
        reader = Reader.of(model, [texts[index] for index in batch], sampling.max_tokens)
        keys = ([sampling.seed, xxhash.xxh64_intdigest(str(list(texts[i])).encode()), i % copies] for i in batch)
        chance = list(map(np.random.default_rng, keys))
        written = {row: results[index] for row, index in enumerate(batch)}
        while written:
            logits = reader(written)[:, : model.tokenizer.text_size]
            tokens = _choose(logits, sampling, np.array([chance[row].random() for row in written]))
            for (row, new), token in zip(list(written.items()), tokens, strict=True):
                new += [token] * (goes_on := token != model.tokenizer.eos_id)
                if not goes_on or len(new) == sampling.max_tokens or _has_stopped(model, new, sampling.stop):
                    del written[row]
            progress(done + len(batch) - len(written), len(texts))
        done += len(batch)
    return results


def _batches(model: Model, texts: Sequence[Sequence[int]], budget: int) -> Iterator[list[int]]:
    own, (most, room) = model.architecture, _BATCH["cpu" if not model.architecture.is_neural else model.device.type]
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    while order:
        per_text = 8 * own.layers * own.kv_heads * own.head_width * (len(texts[order[0]]) + min(budget, own.context))
        size = min(most, max(1, room // per_text))
        yield order[:size]
        del order[:size]


def _choose(logits: Tensor, sampling: Sampling, chance: Array) -> list[int]:
    """Given a number from 0 to 1 for each row."""
    if not sampling.temperature:  # numpy's is vectorised, which on a CPU torch's is not
        return list((logits.float().numpy() if logits.is_cpu else logits).argmax(-1).tolist())
    best, tokens = (each.cpu() for each in logits.topk(min(sampling.top_k, logits.shape[1])))
    below = ((best - best[:, :1]).double() / sampling.temperature).softmax(-1).cumsum(-1)[:, :-1]
    return tokens.gather(1, (below <= torch.from_numpy(chance)[:, None]).sum(1, keepdim=True))[:, 0].tolist()


def _has_stopped(model: Model, new: list[int], stop: Sequence[str]) -> bool:
    return any(each in model.tokenizer.decode(new[-len(each.encode()) - _STOP_MARGIN :]) for each in stop)

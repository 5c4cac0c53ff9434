"""Continue a prompt."""

from collections.abc import Iterator

import torch

from pfm_core.errors import Mistake
from pfm_core.models.attention import KVCache
from pfm_core.models.transformer import Transformer


def generate(
    model: Transformer, prompt: str, max_tokens: int = 100, temperature: float = 0.8, top_k: int = 50, seed: int = 0
) -> str:
    """The text that follows `prompt`, up to the end token. A temperature of 0 is greedy."""
    if model.architecture.labels:
        raise Mistake("This model is a classifier, which generates no text. Use the pretrained model.")
    ids = model.tokenizer.encode_prompt(prompt)
    if len(ids) > (context := model.architecture.context):
        raise Mistake(f"The prompt has {len(ids)} tokens, but the model reads at most {context}. Shorten it.")
    new = list(sample(model, ids, max_tokens, temperature, top_k, seed))
    # Some decoders drop a space at the start, so the new tokens can't be decoded alone.
    return model.tokenizer.decode(ids + new)[len(model.tokenizer.decode(ids)) :]


@torch.inference_mode()
def sample(
    model: Transformer, prompt: list[int], max_tokens: int, temperature: float, top_k: int, seed: int
) -> Iterator[int]:
    """New token ids. When the context is full, the model reads on from its latter half."""
    generator = torch.Generator().manual_seed(seed)
    cache = KVCache(min(model.architecture.context, len(prompt) + max_tokens))
    ids, unread = list(prompt), prompt
    for _ in range(max_tokens):
        if cache.length + len(unread) > cache.capacity:
            cache.length, unread = 0, ids[-cache.capacity // 2 :]
        states = model.states(torch.tensor([unread], device=model.device), cache=cache)
        logits = model.head(states[0, -1])[: model.tokenizer.vocab_size].float().cpu()
        best, tokens = logits.topk(min(top_k, len(logits)) if temperature else 1)
        chances = ((best - best[0]) / (temperature or 1)).softmax(0)
        token = int(tokens[torch.multinomial(chances, 1, generator=generator)])
        if token == model.tokenizer.eos_id:
            return
        yield token
        ids.append(token)
        unread = [token]

"""Continue a prompt."""

import torch

from pfm_core.errors import Mistake
from pfm_core.models.model import Model


def generate(
    model: Model, prompt: str, max_tokens: int = 100, temperature: float = 0.8, top_k: int = 50, seed: int = 0
) -> str:
    """The text that follows `prompt`, or an encoder-decoder's answer to it. A temperature of 0 is greedy."""
    own, tokenizer = model.architecture, model.tokenizer
    if own.output not in ("next", "sequence"):
        advice = " `pfm fill` shows what it predicts." * (own.output in ("masked", "permuted"))
        raise Mistake(f"This {own.family} is {own.description}, which generates no text.{advice}")
    ids = prompt_ids(model, prompt)
    new = sample(model, ids, max_tokens, temperature, top_k, seed)
    if own.output == "sequence":
        return tokenizer.decode([token for token in new if token not in (tokenizer.bos_id, tokenizer.pad_id)])
    # Some decoders drop a space at the start, so the new tokens can't be decoded alone.
    return tokenizer.decode(ids + new)[len(tokenizer.decode(ids)) :]


def prompt_ids(model: Model, prompt: str) -> list[int]:
    ids = model.tokenizer.encode_prompt(prompt)
    if len(ids) > (context := model.architecture.context):
        raise Mistake(f"The text has {len(ids)} tokens, but the model reads at most {context}. Shorten it.")
    return ids


@torch.inference_mode()
def sample(model: Model, prompt: list[int], max_tokens: int, temperature: float, top_k: int, seed: int) -> list[int]:
    """New token ids, up to the end token."""
    generator, reader, written = torch.Generator().manual_seed(seed), model.reader(prompt, max_tokens), list[int]()
    while len(written) < max_tokens:
        logits = reader(written)[: model.tokenizer.vocab_size].float().cpu()
        best, tokens = logits.topk(min(top_k, len(logits)) if temperature else 1)
        chances = ((best - best[0]) / (temperature or 1)).softmax(0)
        if (token := int(tokens[torch.multinomial(chances, 1, generator=generator)])) == model.tokenizer.eos_id:
            break
        written.append(token)
    return written

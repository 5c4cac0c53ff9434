"""Beam search for an encoder-decoder, by the rules that `transformers` follows by default."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from pfm_core.errors import Mistake
from pfm_core.inference.readers import Translating
from pfm_core.models.model import Model


@dataclass
class _Search:
    running: list[list[int]]  # a row of the cache for each
    finished: list[tuple[float, list[int]]] = field(default_factory=list)  # by mean log-probability, the best first


def search(model: Model, prompts: Sequence[Sequence[int]], budget: int, beams: int) -> list[list[int]]:
    """For each prompt, the text that it found with the best mean log-probability."""
    if not (own := model.architecture).encoder_layers:
        raise Mistake(f"Beam search is for encoder-decoders, and this {own.family} is {own.description}.")
    reader, size = Translating(model, prompts, budget), model.tokenizer.text_size
    rows = np.arange(len(prompts)).repeat(beams).tolist()
    logits = reader({index: [] for index in range(len(prompts))})[rows]
    reader.keep(rows)
    searches = going = [_Search([[]] * beams) for _ in prompts]
    sums = torch.tensor([0] + [-torch.inf] * (beams - 1)).repeat(len(prompts))  # the beams begin alike
    for length in range(1, budget + 1):
        totals = logits.float().log_softmax(-1)[:, :size] + sums.to(logits.device)[:, None]
        best, places = (each.tolist() for each in totals.reshape(len(going), -1).topk(2 * beams))
        survivors = list[tuple[int, float]]()  # each one's parent row, and its sum
        for number, each in enumerate(going):
            alive = []
            for rank, (total, place) in enumerate(zip(best[number], places[number], strict=True)):
                text = [*each.running[place // size], place % size]
                if text[-1] not in model.tokenizer.stop_ids and length < budget:
                    alive.append((text, number * beams + place // size, total))
                elif rank < beams:
                    each.finished = sorted([*each.finished, (total / length, text)], reverse=True)[:beams]
            can_gain = alive and (len(each.finished) < beams or alive[0][2] / length > each.finished[-1][0])
            each.running = [text for text, *_ in alive[:beams]] if can_gain else []
            survivors += [(parent, total) for _, parent, total in alive[: len(each.running)]]
        if not (going := [each for each in going if each.running]):
            break
        parents, so_far = map(list, zip(*survivors, strict=True))
        if len(parents) < len(reader.rows):
            reader.keep(parents)
        else:
            reader.cache.follow(model.tensor(np.array(parents)))
        sums = torch.tensor(so_far)
        logits = model.head(reader.read([text[-1] for each in going for text in each.running]))
    return [each.finished[0][1] for each in searches]

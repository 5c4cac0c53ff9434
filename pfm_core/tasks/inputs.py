"""Put texts into a model's template and context."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pfm_core.errors import Mistake
from pfm_core.shards.packing import Reading
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.task import Lesson

if TYPE_CHECKING:
    from pfm_core.models.model import Model

Ids = Sequence[int]


def room(model: "Model", texts: int = 1) -> int:
    """The tokens that so many texts may have together."""
    context, frame = model.architecture.context, model.tokenizer.frames[texts - 1]
    if context - len(frame) < 2 * texts:
        raise Mistake(
            f"The model reads {context} tokens, of which its template takes {len(frame)}. That leaves too few."
        )
    return context - len(frame)


def lead(model: "Model", texts: int = 1) -> int:
    """The template's tokens before the last of so many texts."""
    return sum(each.place < texts for each in model.tokenizer.frames[texts - 1])


def framed(model: "Model", *texts: Ids, targets: int | None = 1) -> Reading:
    """One text or two that fit. The last `targets` positions are scored, or with None all."""
    tokenizer, ids, segments = model.tokenizer, list[int](), list[int]()
    for place, text in zip((0, 1, 2), (texts[0], texts[1] if texts[1:] else (), ()), strict=True):
        frame = [each for each in tokenizer.frames[len(texts) - 1] if each.place == place]
        ids += [*(each.id for each in frame), *text]
        segments += [each.segment for each in frame] + [place and tokenizer.second_segment] * len(text)
    if not ids:
        ids, segments = [tokenizer.bos_id], [0]
    return Reading(ids, [0] * (targets or len(ids)), segments if model.architecture.segments > 1 else ())


def fitted(model: "Model", *texts: Ids) -> tuple[list[Ids], bool]:
    """Cut at their ends, the longer one first. Also whether any was cut."""
    limit = room(model, len(texts))
    if sum(map(len, texts)) <= limit:
        return list(texts), False
    first = max(limit - len(texts[1]), (limit + (len(texts[0]) > len(texts[1]))) // 2) if texts[1:] else limit
    return [texts[0][:first], *(text[: limit - len(texts[0][:first])] for text in texts[1:])], True


def whole_texts(model: "Model", examples: Examples) -> list[Lesson]:
    """For a head that judges each `text`, or its pair with `text_pair`."""
    firsts, pairs = model.encode(examples["text"]), examples.get("text_pair")
    seconds, lessons = model.encode([text or "" for text in pairs]) if any(pairs) else firsts, []
    for first, second, pair in zip(firsts, seconds, pairs, strict=True):
        texts, cut = fitted(model, first, second) if pair else fitted(model, first)
        orders = [texts, texts[::-1]][: 1 + model.architecture.both_orders]
        lessons.append(Lesson([framed(model, *each) for each in orders], cut))
    return lessons


def prompted(model: "Model", ids: Ids, reserved: int) -> tuple[list[int], bool]:
    """A prompt that leaves a decoder `reserved` positions. It loses its beginning, where the shots are, if need be."""
    own, tokenizer = model.architecture, model.tokenizer
    limit = max(1, room(model) - reserved * (not own.encoder_layers))
    return tokenizer.framed(ids[-limit:], own.context), len(ids) > limit


def continued(model: "Model", prompt: Ids, targets: Ids) -> Reading:
    """For scoring `targets` after a framed `prompt`."""
    if model.architecture.encoder_layers:
        return Reading(targets, targets, source=prompt)
    return Reading([*prompt, *targets[:-1]], targets)

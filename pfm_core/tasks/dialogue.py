"""What the tasks on conversations share: putting them into a model's chat template and context."""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import IGNORE, Array, Reading
from pfm_core.tasks import conversations
from pfm_core.tasks.conversations import Messages, plain_text
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.task import Lesson, Trainable

if TYPE_CHECKING:
    from pfm_core.models.model import Model
    from pfm_tokenizers.chat import Chat, Encoded


def chat_of(model: "Model", turns: bool = True) -> "Chat":
    """Its own template, or the one that finetuning would give it."""
    from pfm_tokenizers.chat import with_template

    tokenizer = model.tokenizer
    return (tokenizer if tokenizer.config.get("chat_template") else with_template(tokenizer, turns)).chat


@contextmanager
def blamed(examples: Examples, index: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise examples.mistake(index, f"{error}.") from None


def encoded(chat: "Chat", examples: Examples, each: Iterable[tuple[Messages, int | None]]) -> list["Encoded"]:
    """Given for each example its messages, and the first whose replies count; or None, for a prompt."""
    written = []
    for index, (messages, since) in enumerate(each):
        with blamed(examples, index):
            written.append(chat.written(messages, since))
    start = chat.tokenizer.bos_id  # for a reply that nothing stands before
    return [
        (np.r_[start, ids], np.r_[False, marked]) if marked[:1].all() else (ids, marked)
        for ids, marked in chat.encode(written)
    ]


def fitted(texts: Sequence["Encoded"], limit: int) -> tuple[list["Encoded"], bool]:
    """Texts with one prompt, which loses its beginning until it takes half the `limit`. Then they lose their ends."""
    excess = max(len(ids) for ids, _ in texts) - limit
    prompt = min(int(np.append(marked, True).argmax()) for _, marked in texts)
    start = max(0, min(excess, prompt - limit // 2))
    return [(ids[start:][:limit], marked[start:][:limit]) for ids, marked in texts], excess > 0


def compact(ids: Array) -> Sequence[int]:
    """A ninth of a list's size."""
    return array("i", ids.astype(np.intc).tobytes())


def scored(ids: Array, marked: Array) -> Reading:
    """With the marked tokens as its targets. What follows the last of them is not read."""
    if not len(places := np.flatnonzero(marked[1:]) + 1):
        return Reading([0])
    return Reading(compact(ids[: places[-1]]), compact(np.where(marked, ids, IGNORE)[places[0] : places[-1] + 1]))


def prompted(chat: "Chat", examples: Examples, prompts: Iterable[Messages], limit: int) -> list[Lesson]:
    """A prompt that is too long loses its beginning."""
    found = encoded(chat, examples, ((messages, None) for messages in prompts))
    return [Lesson([Reading(compact(ids[-limit:]))], len(ids) > limit) for ids, _ in found]


class Conversational(Trainable):
    outputs: Sequence[str] = ("next",)
    takes_advice = False
    advice = "Only a decoder holds conversations. An encoder-decoder learns to reply with `task: seq2seq`."

    def refuse(self, own: Architecture) -> None:
        super().refuse(own)
        if own.output == "next" and not own.is_plain_decoder:
            raise Mistake(f"Conversations need a decoder such as qwen3, llama or gpt2, not {own.family}.")

    def adapt(self, own: Architecture, train: Examples) -> Architecture:
        self.refuse(own)
        return own.for_output("next", task=self.settings.task)

    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        return self.lessons(model, examples)

    def limit(self, own: Architecture) -> int:
        return min(own.context, self.settings.max_length or own.context)

    def prompts(self, examples: Examples) -> list[Messages]:
        given = zip(examples.get("system"), examples.get("prompt"), strict=True)
        return [conversations.with_system(system, conversations.unanswered(each or [])) for system, each in given]

    def needs_turns(self, examples: Examples) -> bool:
        """Otherwise a model without a template continues the prompts as they are."""
        return "turns" in examples.columns or any(len(each) > 1 for each in self.prompts(examples))

    def posed(self, examples: Examples) -> Examples:
        """A prompt that comes again gets another sample."""
        counters = defaultdict[str, Iterator[int]](itertools.count)
        examples = examples.having(repeats=[next(counters[plain_text(each)]) for each in self.prompts(examples)])
        return examples.having(turns=[True] * len(examples)) if self.needs_turns(examples) else examples

    def everything(self, examples: Examples) -> Iterator[Messages]:
        """All that is said in each example."""
        roles = ("system", "prompt", "completion", "chosen", "rejected")
        for system, *parts in zip(*map(examples.get, roles), strict=True):
            yield conversations.with_system(system, [each for part in parts for each in part or ()])

    def refuse_markers(self, examples: Examples, markers: Sequence[str]) -> None:
        from pfm_tokenizers.chat import refuse_markers

        for index, messages in enumerate(self.everything(examples)):
            with blamed(examples, index):
                refuse_markers(messages, markers)

    def texts(self, examples: Examples) -> list[list[str]]:
        return [[each["content"] for each in messages] for messages in self.everything(examples)]

    def kin(self, examples: Examples) -> Sequence[Any]:
        return [plain_text(each) or index for index, each in enumerate(self.prompts(examples))]

"""Hold a conversation with a chat model."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pfm_core.errors import Mistake
from pfm_core.inference.generation import Sampling, text_of, writing
from pfm_core.models.model import Model
from pfm_core.tasks.conversations import Messages, turn, with_system
from pfm_tokenizers.chat import has_turns, without_markers


@dataclass
class Conversation:
    model: Model
    sampling: Sampling
    system: str | None = None
    messages: Messages = field(default_factory=list)

    def __post_init__(self) -> None:
        own = self.model.architecture
        if own.output != "next" or not has_turns(self.model.tokenizer):
            what = "has no chat template" if own.output == "next" else f"is {own.description}"
            raise Mistake(f"This {own.family} {what}. Finetune a decoder with `task: sft`, or use `pfm generate`.")

    def reply(self, text: str) -> Iterator[str]:
        """The reply, as it is written. Both turns join the conversation once it is whole."""
        messages = [*self.messages, turn("user", text)]
        prompt, shown, reply = self._prompt(messages), "", ""
        room = self.model.architecture.context - len(prompt) + 1
        sampling = replace(self.sampling, max_tokens=min(self.sampling.max_tokens, room))
        for _, new, is_whole in writing(self.model, [prompt], sampling):
            reply = text_of(self.model, prompt[-1:], new, sampling.stop)
            if len(certain := reply if is_whole else self._certain(reply)) > len(shown):
                yield certain[len(shown) :]
                shown = certain
        self.messages = [*messages, turn("assistant", without_markers(reply, self.model.tokenizer.chat.markers))]

    def _certain(self, text: str) -> str:
        """Without half a character, or what may be the beginning of a stop string."""
        text = text.rstrip("\ufffd")
        held = (size for each in self.sampling.stop for size in range(len(each)) if text.endswith(each[:size]))
        return text[: len(text) - max(held, default=0)]

    def _prompt(self, messages: Messages) -> list[int]:
        """The oldest turns are forgotten until there is room for the reply."""
        chat, context = self.model.tokenizer.chat, self.model.architecture.context
        for first in range(0, len(messages), 2):
            try:
                [(ids, _)] = chat.encode([chat.written(with_system(self.system, messages[first:]), None)])
            except ValueError as error:
                raise Mistake(f"The message is refused: {error}.") from None
            if len(ids) <= context - min(self.sampling.max_tokens, context // 2):
                break
        if len(ids) > context:
            raise Mistake(f"The message has {len(ids)} tokens, but the model reads at most {context}. Shorten it.")
        return list(ids.tolist())

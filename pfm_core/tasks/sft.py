"""Instruction tuning: write what the assistant wrote, and end the turn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.tasks import conversations, dialogue, replies
from pfm_core.tasks.conversations import Messages
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric, exponential, ratio
from pfm_core.tasks.task import Lesson, Prediction, column

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model


class Sft(dialogue.Conversational):
    def criteria(self, own: Architecture) -> Sequence[str]:
        return ["loss"]

    def needs_turns(self, examples: Examples) -> bool:
        return True

    def _conversations(self, examples: Examples) -> list[tuple[Messages, int]]:
        """Each with the message from which replies count: all of a chat's do, but none of a completion's prompt."""
        found = []
        for system, prompt, completion in zip(*map(examples.get, ("system", "prompt", "completion")), strict=True):
            messages = conversations.with_system(system, prompt)
            is_whole = not completion or (messages and messages[-1]["role"] == "assistant")
            found.append((messages, 0) if is_whole else (messages + completion, len(messages)))
        return found

    def answers(self, own: Architecture | None, examples: Examples) -> list[Any]:
        """The last reply that says something."""
        said = (
            [each for each in messages[since:] if each["role"] == "assistant"]
            for messages, since in self._conversations(examples)
        )
        return [next((each["content"] for each in reversed(turns) if each["content"].strip()), None) for turns in said]

    def settled(self, examples: Examples) -> Examples:
        if not any(self.answers(None, examples)):
            raise Mistake(
                f"{examples.file}: nothing is supervised, as no example has a reply. That is a message with the role "
                f"`assistant`, or a column named {' or '.join(conversations.REPLIES)}. For another, set "
                "`columns.completion`."
            )
        return examples

    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        """Without a reply there is no target. One that is cut has no end, or the model would learn to break off."""
        own, lessons = model.architecture, []
        texts = dialogue.encoded(dialogue.chat_of(model), examples, self._conversations(examples))
        for (ids, marked), answer in zip(texts, self.answers(own, examples), strict=True):
            [text], cut = dialogue.fitted([(ids, marked & bool(answer))], self.limit(own))
            lessons.append(Lesson([dialogue.scored(*text)], cut))
        return lessons

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        return self.solved(model, examples)

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        """Without answers, or with `max_tokens`, it also writes replies."""
        from pfm_core.inference.scoring import token_scores

        lessons = self.solved(model, examples) if examples.answered else []
        found: list[Prediction] = [{} for _ in examples.lines]
        if not lessons or self.settings.max_tokens:
            found = replies.write(
                model, dialogue.chat_of(model), examples, self.prompts(examples), self.settings, progress
            )
        scores = token_scores(model, [each.readings for each in lessons], progress)
        for each, lesson, logs in zip(found, lessons, scores, strict=False):
            each |= {"nats": -float(logs.sum()), "tokens": len(logs), "truncated": lesson.truncated}
        return found

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        sums = np.array(column(predictions, "nats")), np.array(column(predictions, "tokens"))
        metrics = {"loss": ratio(*sums), "perplexity": ratio(*sums, then=exponential)}
        return metrics | (replies.habits(predictions) if self.settings.max_tokens else {})

"""Pairs of a chosen and a rejected reply: for a reward model, and for direct preference optimisation."""

import itertools
import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import Array, Reading
from pfm_core.tasks import dialogue, inputs
from pfm_core.tasks.conversations import Messages, plain_text, turn, unanswered, with_system
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric, mean
from pfm_core.tasks.task import Lesson, Prediction, by_lesson, head_logits

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model
    from pfm_tokenizers.chat import Encoded


def _apart(prompt: Messages, sides: list[Messages]) -> tuple[Messages, list[Messages]]:
    """The prompt and the replies, though each side may begin with the prompt, and then it need not be given."""
    if any(each[0]["role"] != "assistant" for each in sides):
        system = next((each["content"] for each in prompt if each["role"] == "system"), None)
        wholes = [prompt + each if each[0]["role"] == "assistant" else with_system(system, each) for each in sides]
        alike = itertools.takewhile(lambda both: both[0] == both[1], zip(*wholes, strict=False))
        prompt = unanswered([message for message, _ in alike])
        if all(each["role"] == "system" for each in prompt):
            raise ValueError("chosen and rejected must begin with the same message of the user")
        return prompt, [each[len(prompt) :] for each in wholes]
    if prompt or any(each[1:] for each in sides):
        return prompt, sides
    texts = [each[0]["content"] for each in sides]
    words = re.split(r"(\s+)", os.path.commonprefix([f"{each} " for each in texts]))
    shared = "".join(words[:-2])  # of which the last may not be whole
    return [turn("user", shared)], [[turn("assistant", each[len(shared) :])] for each in texts]


def differences(predictions: Sequence[Prediction]) -> Array:
    return np.array([each["chosen_score"] - each["rejected_score"] for each in predictions])


def share_ahead(margins: Array) -> Metric:
    """A tie counts as half."""
    return mean(margins > 0 if margins.all() else (np.sign(margins) + 1) / 2)


class Pairs(dialogue.Conversational):
    def pairs(self, examples: Examples) -> tuple[list[Messages], list[list[Messages]]]:
        """The prompts, and the replies of each side."""
        prompts, sides = [], []
        for index, (system, prompt, *given) in enumerate(zip(*map(examples.get, self.kind.roles), strict=True)):
            with dialogue.blamed(examples, index):
                prompt, pair = _apart(unanswered(prompt or []), given)
            if not all(any(each["role"] == "assistant" for each in side) for side in pair):
                raise examples.mistake(index, "each of chosen and rejected must end in a reply of the assistant.")
            prompts.append(with_system(system, prompt))
            sides.append(pair)
        return prompts, list(map(list, zip(*sides, strict=True)))

    def settled(self, examples: Examples) -> Examples:
        prompts, (chosen, rejected) = self.pairs(examples)
        if chosen == rejected:
            raise Mistake(f"{examples.file}: chosen and rejected are the same in every pair.")
        if "prompt" not in examples.columns and 2 * sum(not each[-1]["content"] for each in prompts if each) > len(
            prompts
        ):
            raise Mistake(
                f"{examples.file}: no prompts, in a column or at the start of both texts. Set `columns.prompt`."
            )
        return examples

    def prompts(self, examples: Examples) -> list[Messages]:
        return self.pairs(examples)[0]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        margins = self.margins(examples, differences(predictions))
        return {"accuracy": share_ahead(margins), "loss": mean(np.logaddexp(0, -margins))}

    def margins(self, examples: Examples, gaps: Array) -> Array:
        return gaps

    @abstractmethod
    def scores(self, model: "Model", lessons: list[Lesson], progress: "Progress") -> list[list[float]]:
        """Of each lesson's readings."""

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        lessons = self.lessons(model, examples)
        return [
            {"chosen_score": chosen, "rejected_score": rejected, "truncated": lesson.truncated}
            for lesson, (chosen, rejected) in zip(lessons, self.scores(model, lessons, progress), strict=True)
        ]

    def in_template(
        self, model: "Model", examples: Examples, prompts: list[Messages], sides: Sequence[list[Messages]]
    ) -> list[tuple[list["Encoded"], bool]]:
        """For each prompt its text with each side's reply, and whether they were cut."""
        chat, limit = dialogue.chat_of(model, self.needs_turns(examples)), self.limit(model.architecture)
        wholes = (
            [(prompt + reply, len(prompt)) for prompt, reply in zip(prompts, side, strict=True)] for side in sides
        )
        texts = [dialogue.encoded(chat, examples, each) for each in wholes]
        return [dialogue.fitted(each, limit) for each in zip(*texts, strict=True)]


class Reward(Pairs):
    """Bradley and Terry's model, as in Stiennon et al., 2020: a softmax over the two replies' scores."""

    outputs = ("labels",)
    advice = "It gives no reward: finetune it with `task: reward` first."

    def refuse(self, own: Architecture) -> None:
        super().refuse(own)
        if len(own.labels) > 2 or own.multi_label:
            raise Mistake(f"This {own.family} is a classifier of {len(own.labels)} labels. {self.advice}")

    def adapt(self, own: Architecture, train: Examples) -> Architecture:
        return own.for_output("labels", ("reward",), task="reward")

    def needs_turns(self, examples: Examples) -> bool:
        return True

    def judged(
        self, model: "Model", examples: Examples, prompts: list[Messages], sides: Sequence[list[Messages]]
    ) -> list[Lesson]:
        """A decoder reads its chat template, and an encoder a pair of texts. A classifier reads the reply alone."""
        if reads_chats(own := model.architecture):
            texts = self.in_template(model, examples, prompts, sides)
            return [Lesson([_whole(ids, model.tokenizer.pad_id) for ids, _ in each], cut) for each, cut in texts]
        lessons, room = [], min(self.limit(own), inputs.room(model, 2))
        encoded = (model.encode(list(map(plain_text, each))) for each in (prompts, *sides))
        for prompt, *replies in zip(*encoded, strict=True):
            prompt *= _reads_prompts(own)
            wholes = (np.array(prompt + each, int) for each in replies)
            kept, cut = dialogue.fitted([(ids, np.arange(len(ids)) >= len(prompt)) for ids in wholes], room)
            halves = ([ids[~marked].tolist(), ids[marked].tolist()] for ids, marked in kept)
            lessons.append(Lesson([inputs.framed(model, *each[not prompt :]) for each in halves], cut))
        return lessons

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        return self.judged(model, examples, *self.pairs(examples))

    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        return [replace(lesson, answers=[0]) for lesson in self.lessons(model, examples)]

    def scores(self, model: "Model", lessons: list[Lesson], progress: "Progress") -> list[list[float]]:
        """Of two labels, the log-odds of the second."""
        found = head_logits(model, lessons, progress)
        return [[float(each[0, -1] - each[0, :-1].sum()) for each in logits] for _, logits in found]


def _whole(ids: Array, pad_id: int) -> Reading:
    """`transformers` takes the score at the last token that is no padding."""
    return Reading(dialogue.compact(ids[: -1 if ids[-1] == pad_id else None]), [0])


def _reads_prompts(reward: Architecture) -> bool:
    return len(reward.labels) == 1 and reward.task in ("", "reward")


def reads_chats(reward: Architecture) -> bool:
    return reward.is_plain_decoder and _reads_prompts(reward)


class Dpo(Pairs):
    """Rafailov et al., 2023. In training, the column `reference` has the difference of the scores before it."""

    def margins(self, examples: Examples, gaps: Array) -> Array:
        return np.asarray(self.settings.beta_in_force * (gaps - examples.columns.get("reference", 0)))

    def criteria(self, own: Architecture) -> Sequence[str]:
        return ["loss", "accuracy"]

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        texts = self.in_template(model, examples, *self.pairs(examples))
        return [Lesson([dialogue.scored(*each) for each in pair], cut) for pair, cut in texts]

    def scores(self, model: "Model", lessons: list[Lesson], progress: "Progress") -> list[list[float]]:
        from pfm_core.inference.scoring import token_scores

        found = token_scores(model, [each.readings for each in lessons], progress)
        return [[float(each.sum()) for each in logs] for _, logs in by_lesson(lessons, found)]

"""Tasks in which a model's replies get a reward: from a model, the user's function, or by their answer."""

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core import storage
from pfm_core.models.architecture import Architecture
from pfm_core.plugins import load_function
from pfm_core.tasks import dialogue, preferences, replies
from pfm_core.tasks.answers import extracted, finals
from pfm_core.tasks.conversations import plain_text, turn
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric, mean
from pfm_core.tasks.settings import Asking
from pfm_core.tasks.task import Lesson, Prediction, column

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model
    from pfm_tokenizers.chat import Chat

JUDGING = preferences.Reward(Asking(task="reward"))
_SHOWN = 600  # characters of a sample's prompt, and of its reply


class Rewarded(dialogue.Conversational):
    def criteria(self, own: Architecture) -> Sequence[str]:
        return ["reward"]

    def settled(self, examples: Examples) -> Examples:
        if not self.settings.reward and not all(answers := examples.get("answer")):
            message = "no column 'answer' to check replies by. Set `columns.answer`, or name a `reward`."
            raise examples.mistake(answers.index(None), message)
        for index in (index for index, each in enumerate(self.prompts(examples)) if not each):
            raise examples.mistake(index, "there is no prompt, as all the messages are the assistant's.")
        return examples

    def answers(self, own: Architecture | None, examples: Examples) -> list[Any]:
        return [each and finals(each, self.settings.extract) for each in examples.get("answer")]

    def _chat(self, model: "Model", examples: Examples) -> "Chat":
        return dialogue.chat_of(model, self.needs_turns(examples))

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        return replies.posed(model, self._chat(model, examples), examples, self.prompts(examples), self.settings)

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        chat, prompts = self._chat(model, examples), self.prompts(examples)
        found = replies.write(model, chat, examples, prompts, self.settings, progress)
        return [
            each | {"reward": value} for each, value in zip(found, self.rewards(examples, column(found)), strict=True)
        ]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        return {"reward": mean(column(predictions, "reward")), **replies.habits(predictions)}

    def rewards(self, examples: Examples, texts: Sequence[str]) -> Sequence[float]:
        """Given a reply to each example."""
        if self.settings.reward_function:
            return [self._by_function(examples, index, text) for index, text in enumerate(texts)]
        if self.settings.reward:
            return self._by_model(examples, texts) if texts else []
        pairs = zip(texts, self.answers(None, examples), strict=True)
        return [extracted(text, self.settings.extract, accepted) in filter(None, accepted) for text, accepted in pairs]

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        file, name = self.settings.reward_function or ("", "")
        return load_function(storage.read(file), file, name, "reward")

    def _by_function(self, examples: Examples, index: int, text: str) -> float:
        function, where = self.function, f"on the reply {text!r:.80}, the reward function"
        try:
            value = function(text, examples["record"][index])
        except Exception as error:
            raise examples.mistake(index, f"{where} fails with {type(error).__name__}: {error}") from None
        if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
            raise examples.mistake(index, f"{where} returned {value!r:.40}, not a finite number.")
        return float(value)

    @functools.cached_property
    def _judge(self) -> "Model":
        from pfm_core.inference.placement import on_device

        return on_device(str(self.settings.reward))

    def _by_model(self, examples: Examples, texts: Sequence[str]) -> list[float]:
        """A reply cannot earn its reward by forging a turn."""
        from pfm_core.inference.scoring import quietly
        from pfm_tokenizers.chat import without_markers

        judge = self._judge
        markers = dialogue.chat_of(judge).markers if preferences.reads_chats(judge.architecture) else []
        said = [[turn("assistant", without_markers(text, markers))] for text in texts]
        lessons = JUDGING.judged(judge, examples, self.prompts(examples), [said])
        return [score for [score] in JUDGING.scores(judge, lessons, quietly)]

    def sample(self, examples: Examples, index: int, reply: str, reward: float) -> dict[str, Any]:
        """For people to read."""
        [prompt] = self.prompts(examples.take([index]))
        return {"prompt": plain_text(prompt)[-_SHOWN:], "reply": reply[:_SHOWN], "reward": float(reward)}


class WinRate(Rewarded):
    rival = True

    def versus(self, ours: list[Prediction], theirs: list[Prediction]) -> list[Prediction]:
        pairs = zip(ours, theirs, strict=True)
        return [each | {f"rival_{key}": other[key] for key in ("prediction", "reward")} for each, other in pairs]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        """Equal replies tie, however their rewards were rounded."""
        ours, theirs = (np.array(column(predictions, key), float) for key in ("reward", "rival_reward"))
        differ = [each["prediction"] != each["rival_prediction"] for each in predictions]
        rewards = {"reward": mean(ours), "rival_reward": mean(theirs)}
        return {"win_rate": preferences.share_ahead((ours - theirs) * differ), **rewards, **replies.habits(predictions)}

"""The stretch of a context that answers a question, found as in BERT (Devlin et al., 2019)."""

import re
import string
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import Array
from pfm_core.tasks import inputs
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric, mean
from pfm_core.tasks.task import Lesson, Prediction, Trainable, column, head_logits, softmax

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model

_WINDOW, _OVERLAP, _QUESTION, _ANSWER = 384, 128, 64, 30  # tokens
_NEARBY = 100  # characters
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalised(answer: str) -> list[str]:
    """An answer's words as SQuAD compares them (Rajpurkar et al., 2016)."""
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _f1(found: list[str], truth: list[str]) -> float:
    return 2 * (Counter(found) & Counter(truth)).total() / len(found + truth) if found + truth else 1


def _place(context: str, question: str, answer: str, start: int | None) -> tuple[int, int] | None:
    """Without a right offset: of the places that have the answer, the one amid most of the question's words."""
    if start is not None and context[start:].startswith(answer):
        return start + len(answer) - len(answer.lstrip()), start + len(answer.rstrip())
    asked, pattern = set(normalised(question)), r"\s+".join(map(re.escape, answer.split()))

    def nearness(span: tuple[int, int]) -> int:
        return len(asked.intersection(normalised(context[max(0, span[0] - _NEARBY) : span[1] + _NEARBY])))

    for each in (rf"(?<!\w){pattern}(?!\w)", pattern, f"(?i){pattern}"):
        if spans := [match.span() for match in re.finditer(each, context)]:
            return max(spans, key=nearness)
    return None


@dataclass(frozen=True)
class _Windows:
    lesson: Lesson
    parts: list[range]  # of the context's tokens
    lead: int  # where such a part begins in its reading
    offsets: Array  # [tokens, 2]


class AnswerSpan(Trainable):
    outputs = ("spans",)
    advice = "It marks no answers: finetune it with `task: answer-span` first."
    takes_advice = False

    def posed(self, examples: Examples) -> Examples:
        """As for SQuAD 2.0, a model may give no answer if some questions have none."""
        return examples.having(may_abstain=[[] in examples["answer"]] * len(examples))

    def adapt(self, own: Architecture, train: Examples) -> Architecture:
        if not own.attends and own.network != "lstm":
            raise Mistake(f"{own.family} reads too few words at a time to relate a question to its context.")
        self._places(train)
        return own.for_output("spans", ("start", "end"), task="answer-span", abstains=[] in train["answer"])

    def answers(self, own: Architecture, examples: Examples) -> list[Any]:
        return [[text for text, _ in each] for each in examples["answer"]]

    def answer_of(self, prediction: Prediction) -> Any:
        return [(prediction["prediction"], prediction["start"])] * bool(prediction["prediction"])

    def _places(self, examples: Examples) -> list[tuple[int, int] | None]:
        places = []
        for index, (*asked, answers) in enumerate(zip(*map(examples.get, self.kind.roles), strict=True)):
            places.append(next(filter(None, (_place(*asked, *answer) for answer in answers)), None))
            if answers and not places[-1]:
                raise examples.mistake(index, f"the answer '{answers[0][0]:.60}' is not in its context.")
        return places

    def _windows(self, model: "Model", examples: Examples) -> list[_Windows]:
        """A context that doesn't fit is read in windows that overlap, each after the question."""
        contexts, found = list(dict.fromkeys(examples["context"])), []
        encoded = dict(zip(contexts, model.encode(contexts), strict=True))
        offsets = dict(zip(contexts, map(np.array, model.tokenizer.offsets(contexts)), strict=True))
        room = inputs.room(model, 2) - max(0, model.architecture.context - _WINDOW)
        questions = model.encode([question.lstrip() for question in examples["question"]])
        for context, whole in zip(examples["context"], questions, strict=True):
            ids, question = encoded[context], whole[: min(_QUESTION, room // 2)]
            size = room - len(question)
            overlap = min(_OVERLAP, size // 2)
            parts = [range(len(ids))[at : at + size] for at in range(0, max(1, len(ids) - overlap), size - overlap)]
            readings = [inputs.framed(model, question, ids[part.start : part.stop], targets=None) for part in parts]
            lead = inputs.lead(model, 2) + len(question)
            found.append(_Windows(Lesson(readings, question != whole), parts, lead, offsets[context].reshape(-1, 2)))
        return found

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        return [each.lesson for each in self._windows(model, examples)]

    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        """A window without the answer points to its first position."""
        lessons = []
        for windows, place in zip(self._windows(model, examples), self._places(examples), strict=True):
            start, stop = place or (0, 0)
            tokens = np.flatnonzero((windows.offsets[:, 1] > start) & (windows.offsets[:, 0] < stop)).tolist()
            ends = [tokens[0], tokens[-1]] if tokens else [-1, -1]
            answers = [
                windows.lead + end - part.start if ends[0] in part and ends[1] in part else 0
                for part in windows.parts
                for end in ends
            ]
            lessons.append(Lesson(windows.lesson.readings, windows.lesson.truncated, answers))
        return lessons

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        every, predictions = self._windows(model, examples), []
        found = head_logits(model, [each.lesson for each in every], progress)
        rows = zip(every, found, examples["context"], examples.get("may_abstain"), strict=True)
        for windows, (lesson, logits), context, may_abstain in rows:
            score, confidence, start, stop = max(map(self._best, [windows] * len(logits), windows.parts, logits))
            none, sure = min((each[0].sum(), softmax(each.T)[:, 0].prod()) for each in logits)
            if (may_abstain or model.architecture.abstains) and none > score:
                confidence, start, stop = float(sure), 0, 0
            answer = context[start:stop]
            marked = {"prediction": answer.strip(), "start": stop - len(answer.lstrip()), "confidence": confidence}
            predictions.append(marked | {"truncated": lesson.truncated})
        return predictions

    def _best(self, windows: _Windows, part: range, logits: Array) -> tuple[float, float, int, int]:
        """A window's best span: the sum of its logits, its probability, and its characters."""
        if not part:
            return -np.inf, 0, 0, 0
        starts, ends = logits[windows.lead : windows.lead + len(part)].T
        ends = np.pad(ends, (0, _ANSWER - 1), constant_values=-np.inf)
        sums = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, _ANSWER)  # by start and length
        first, more = divmod(int(sums.argmax()), _ANSWER)
        chance = softmax(logits.T)[[0, 1], [windows.lead + first, windows.lead + first + more]].prod()
        start, stop = windows.offsets[part[first], 0], windows.offsets[part[first + more], 1]
        return float(sums.max()), float(chance), int(start), int(stop)

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        truths = [[words for words in map(normalised, each) if words] or [[]] for each in self.answers(own, examples)]
        pairs = list(zip(map(normalised, column(predictions)), truths, strict=True))
        return {
            "f1": mean([max(_f1(found, truth) for truth in each) for found, each in pairs]),
            "exact_match": mean([found in each for found, each in pairs]),
        }

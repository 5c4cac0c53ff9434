"""Let a model write, and take its answer from that: with a chain of thought, and by a majority of samples."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import Reading
from pfm_core.tasks import CHATTING, dialogue, inputs, replies, shots
from pfm_core.tasks.answers import extracted, finals
from pfm_core.tasks.conversations import turn
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.likelihood import refuse_counts
from pfm_core.tasks.metrics import Metric, mean
from pfm_core.tasks.seq2seq import Seq2Seq, budget, reserve
from pfm_core.tasks.task import Lesson, Prediction, Task, column

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model

_VOTING_TEMPERATURE = 0.7  # Wang et al., 2023


class Generate(Task):
    outputs, advice = Seq2Seq.outputs, Seq2Seq.advice

    def posed(self, examples: Examples) -> Examples:
        def solutions(solved: Examples) -> list[str]:
            pairs = zip(solved.get("reasoning"), solved["answer"], strict=True)
            return [f"{thoughts} The answer is {each[0]}." if thoughts else each[0] for thoughts, each in pairs]

        return shots.with_shots(examples, self.settings, solutions)

    def refuse(self, own: Architecture) -> None:
        super().refuse(own)
        refuse_counts(own)

    def answers(self, own: Architecture, examples: Examples) -> list[Any]:
        return [finals(each, self.settings.extract) for each in examples["answer"]]

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        if model.architecture.task in CHATTING if self.settings.chat is None else self.settings.chat:
            asked = [[turn("user", prompt)] for prompt in shots.prompts(examples)]
            return replies.posed(model, dialogue.chat_of(model), examples, asked, self.settings)
        reserved = reserve(model.architecture, self.settings)
        prompts = (inputs.prompted(model, ids, reserved) for ids in model.encode(shots.prompts(examples)))
        return [Lesson([Reading(prompt)], cut) for prompt, cut in prompts]

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        from pfm_core.inference.generation import Sampling, sample, text_of

        own, lessons, count = self.settings, self.lessons(model, examples), self.settings.samples or 1
        temperature = _VOTING_TEMPERATURE * (count > 1) if own.temperature is None else own.temperature
        stop = own.stop or [shots.BETWEEN] * bool(own.shots)
        sampling = Sampling(budget(model.architecture, own), temperature, stop=stop, seed=own.seed)
        prompts, predictions = [lesson.readings[0].ids for lesson in lessons], []
        written = iter(sample(model, prompts, sampling, progress, count))
        for lesson, prompt, answers in zip(lessons, prompts, self.answers(model.architecture, examples), strict=True):
            texts = [text_of(model, prompt, next(written), stop) for _ in range(count)]
            votes = Counter(filter(None, (extracted(reply, own.extract, answers) for reply in texts)))
            [(answer, backers)] = votes.most_common(1) or [("", 0)]
            chosen = {"prediction": answer, "confidence": backers / count}
            predictions.append(chosen | {"replies": texts, "truncated": lesson.truncated})
        return predictions

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        pairs = zip(column(predictions), self.answers(own, examples), strict=True)
        return {"accuracy": mean([bool(found) and found in answers for found, answers in pairs])}

"""Let a model write, and take its answer from that: with a chain of thought, and by a majority of samples."""

import re
from collections import Counter
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import Reading
from pfm_core.tasks import inputs, shots
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.likelihood import refuse_counts
from pfm_core.tasks.metrics import Metric, mean
from pfm_core.tasks.seq2seq import Seq2Seq, budget, reserve
from pfm_core.tasks.task import Lesson, Prediction, Task, column

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model

_MARKED = re.compile(r"(?:####|\banswer is:?)\s*([^\n]+)", re.IGNORECASE)
_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])-?\.\d+"
_VOTING_TEMPERATURE = 0.7  # Wang et al., 2023


def _as_number(text: str) -> str | None:
    found = re.fullmatch(rf"\$?({_NUMBER})\.?", text.strip())
    return found and f"{Decimal(found[1].replace(',', '')).normalize():f}"


def _canonical(answer: str) -> str:
    """Marks within it stay, so that 3/4 is not 34."""
    plain = " ".join(answer.casefold().split()).strip(" .,;:!?*\"'()")
    return _as_number(answer) or _as_number(plain) or re.sub(r"^(an?|the) ", "", plain)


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

    def _extracted(self, text: str, numeric: bool) -> str:
        """What the user's pattern finds. Else what follows a marker, or the last number, or the first line."""
        if self.settings.extract:
            matches = [match[match.lastindex or 0] for match in re.finditer(self.settings.extract, text)]
            return _canonical(matches[-1]) if matches else ""
        marked = _MARKED.search(text)
        if numeric:
            numbers = (marked and re.findall(_NUMBER, marked[1])[:1]) or re.findall(_NUMBER, text)
            return _canonical(numbers[-1]) if numbers else ""
        return _canonical(marked[1] if marked else text.strip().partition("\n")[0])

    def answers(self, own: Architecture, examples: Examples) -> list[Any]:
        """An answer may be a worked solution, as in GSM8K."""

        def final(text: str) -> str:
            by_pattern = self.settings.extract and self._extracted(text, numeric=False)
            return by_pattern or _canonical([text, *_MARKED.findall(text)][-1])

        return [list(map(final, each)) for each in examples["answer"]]

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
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
            replies = [text_of(model, prompt, next(written), stop) for _ in range(count)]
            votes = Counter(filter(None, (self._extracted(reply, all(map(_as_number, answers))) for reply in replies)))
            [(answer, backers)] = votes.most_common(1) or [("", 0)]
            chosen = {"prediction": answer, "confidence": backers / count}
            predictions.append(chosen | {"replies": replies, "truncated": lesson.truncated})
        return predictions

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        pairs = zip(column(predictions), self.answers(own, examples), strict=True)
        return {"accuracy": mean([bool(found) and found in answers for found, answers in pairs])}

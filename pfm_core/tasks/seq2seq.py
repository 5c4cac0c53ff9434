"""Write a target for a text: a summary, a reply or a translation. A decoder writes it after the text."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import TYPE_CHECKING, Any

import numpy as np

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture
from pfm_core.shards.packing import Array, Reading
from pfm_core.tasks import inputs
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.likelihood import refuse_counts
from pfm_core.tasks.metrics import Metric, mean, of_columns
from pfm_core.tasks.settings import Asking
from pfm_core.tasks.task import Lesson, Prediction, Trainable, column

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model

_MAX_TOKENS = 256
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han


def budget(own: Architecture, settings: Asking) -> int:
    """The tokens to write."""
    return settings.max_tokens or min(_MAX_TOKENS, own.context if own.encoder_layers else own.context // 2)


def reserve(own: Architecture, settings: Asking) -> int:
    """The positions that a prompt leaves for them. A decoder that needs more forgets the start of its text."""
    return min(budget(own, settings), own.context // 2)


class _Words:
    """ROUGE's own splitter drops all but a to z and digits. On those, this one is the same."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+", text.lower())


class Seq2Seq(Trainable):
    outputs = ("next", "sequence")
    advice = "Only a decoder or an encoder-decoder writes text."
    takes_advice = False

    def criteria(self, own: Architecture) -> Sequence[str]:
        return ["loss"]

    def refuse(self, own: Architecture) -> None:
        super().refuse(own)
        refuse_counts(own)
        if (self.settings.beams or 1) > 1 and not own.encoder_layers:
            raise Mistake(f"`beams` is for encoder-decoders, and this {own.family} is {own.description}.")

    def adapt(self, own: Architecture, train: Examples) -> Architecture:
        self.refuse(own)
        if not own.attends:
            raise Mistake(f"{own.family} reads too few words at a time to write about a text.")
        return own.for_output(own.output, task="seq2seq")

    def answer_of(self, prediction: Prediction) -> Any:
        return [prediction["prediction"]]

    def _prompt(self, model: "Model", ids: list[int], reserved: int) -> tuple[list[int], bool]:
        limit = max(1, inputs.room(model) - reserved * (not model.architecture.encoder_layers))
        return model.tokenizer.framed(ids[:limit], model.architecture.context), len(ids) > limit

    def lessons(self, model: "Model", examples: Examples) -> list[Lesson]:
        prompts = (
            self._prompt(model, ids, reserve(model.architecture, self.settings))
            for ids in model.encode(examples["text"])
        )
        return [Lesson([Reading(prompt)], cut) for prompt, cut in prompts]

    def solved(self, model: "Model", examples: Examples) -> list[Lesson]:
        """On the first of several targets. One that is cut has no end token, or the model would learn to break off."""
        own, tokenizer, lessons = model.architecture, model.tokenizer, []
        texts = [each[0] if own.encoder_layers else f" {each[0].lstrip()}" for each in examples["target"]]
        start = [each.id for each in tokenizer.frames[0] if each.place == 0 and each.id < tokenizer.text_size]
        for ids, target in zip(model.encode(examples["text"]), model.encode(texts), strict=True):
            whole = [*start * bool(own.encoder_layers), *target, tokenizer.eos_id]
            limit = own.context if own.encoder_layers else max(inputs.room(model) - len(ids), inputs.room(model) // 2)
            prompt, cut = self._prompt(model, ids, len(whole[:limit]))
            lessons.append(Lesson([inputs.continued(model, prompt, whole[:limit])], cut or len(whole) > limit))
        return lessons

    def predict(self, model: "Model", examples: Examples, progress: "Progress") -> list[Prediction]:
        from pfm_core.inference.generation import Sampling, sample, text_of

        lessons, stop = self.lessons(model, examples), self.settings.stop
        prompts = [lesson.readings[0].ids for lesson in lessons]
        sampling = Sampling(budget(model.architecture, self.settings), stop=stop, beams=self.settings.beams or 1)
        written = sample(model, prompts, sampling, progress)
        return [
            {"prediction": text_of(model, prompt, new, stop).strip(), "truncated": lesson.truncated}
            for lesson, prompt, new in zip(lessons, prompts, written, strict=True)
        ]

    def nats(self, model: "Model", examples: Examples) -> list[Array]:
        """Of each token of each target."""
        from pfm_core.inference.scoring import likelihoods

        return [-each[:, 0] for each in likelihoods(model, [each.readings[0] for each in self.solved(model, examples)])]

    def measure(self, own: Architecture, examples: Examples, predictions: list[Prediction]) -> dict[str, Metric]:
        """ROUGE is the F1 without stemming, against the best of the targets. BLEU is sacreBLEU's, of the corpus."""
        with redirect_stderr(sys.__stderr__):  # absl would close a notebook's stream when Prefect sets up logging
            from rouge_score.rouge_scorer import RougeScorer
        from sacrebleu import BLEU

        pairs, kinds = list(zip(column(predictions), examples["target"], strict=True)), ["rouge1", "rouge2", "rougeL"]
        rouge = RougeScorer(kinds, tokenizer=_Words())
        scores = [rouge.score_multi(targets, found) for found, targets in pairs]
        joined = "".join(targets[0] for _, targets in pairs)
        unspaced = len(re.findall(f"[{_UNSPACED}]", joined)) > len(joined) / 3
        bleu = BLEU(effective_order=True, tokenize="char" if unspaced else "13a")
        counts = [
            [*each.counts, *each.totals, each.sys_len, each.ref_len]
            for each in map(bleu.sentence_score, *zip(*pairs, strict=True))
        ]

        def of_corpus(rows: Array) -> float:
            sums = rows.sum(0).tolist()
            return min(1, float(BLEU.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], "exp").score) / 100)

        return {kind: mean([float(each[kind].fmeasure) for each in scores]) for kind in kinds} | {
            "bleu": of_columns(of_corpus, np.array(counts)),
            "exact_match": mean([found in map(str.strip, targets) for found, targets in pairs]),
        }

"""The loss on a task's examples, with GPT-1's auxiliary loss and a teacher's advice if they are asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pfm_core.devices import send
from pfm_core.models.additions import Scaled
from pfm_core.models.head import Head
from pfm_core.models.model import Model
from pfm_core.objectives.prediction import given
from pfm_core.objectives.tuning import Tuning
from pfm_core.shards.packing import IGNORE, Array, Rows, in_line, pack
from pfm_core.tasks.task import Lesson, readings_of

TEMPERATURE = 2  # of distillation (Hinton et al., 2015)
_NEVER = -1e4  # the logit of a choice or position that only pads its row


@dataclass(frozen=True)
class Batch:
    """A task's head makes decisions: a label for a text or token, one of the choices, or an end of a span."""

    rows: Rows
    lessons: Sequence[Lesson]
    answers: Array  # by decision
    advised: Array  # the decisions for which there is advice
    advice: Array
    following: Array  # like the rows: each token's successor, if it counts for the auxiliary loss


class Supervised(Tuning[Batch]):
    def __init__(
        self, model: Model, lessons: Sequence[Lesson], seed: int, lm_weight: float, lm_head: Head | None
    ) -> None:
        """`lm_head` is for the auxiliary loss of a model that has another head."""
        super().__init__(model, lessons, seed)
        self.lm_weight, self.lm_head = lm_weight, lm_head
        self.distils = any(lesson.advice is not None for lesson in lessons)

    def prepare(self, places: Sequence[int]) -> Batch:
        lessons = [self.lessons[index] for index in self.indices(places)]
        lined_up = self.model.architecture.is_plain_decoder and not self.lm_weight
        rows = in_line([each.readings for each in lessons]) if lined_up else pack(readings_of(lessons))
        answers, advice = list[Array](), dict[int, Array]()
        for lesson in lessons if self.model.architecture.labels else ():
            advice |= enumerate(() if lesson.advice is None else lesson.advice, len(answers))
            answers += list(lesson.answers)
        advice = {decision: logits for decision, logits in advice.items() if not np.isnan(logits[0])}
        padded = np.full((len(advice), max(map(len, advice.values()), default=0)), _NEVER, np.float32)
        for row, logits in zip(padded, advice.values(), strict=True):
            row[: len(logits)] = logits

        after = np.roll(rows.ids, -1, 1)
        counts = ~np.roll(rows.starts, -1, 1) & (after < self.model.tokenizer.text_size)
        counts &= (rows.targets == IGNORE) | bool(self.lm_head)
        return Batch(
            rows, lessons, np.array(answers), np.array(list(advice), int), padded, np.where(counts, after, IGNORE)
        )

    def counts(self, batch: Batch) -> dict[str, int]:
        counts = {"task": len(batch.answers) if self.model.architecture.labels else given(batch.rows.targets)}
        counts |= {"distillation": len(batch.advised)} if self.distils else {}
        return counts | ({"language_model": given(batch.following)} if self.lm_weight else {})

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        model, states = self.model, self.model.read(batch.rows)
        features, targets = model.scored(batch.rows, states)
        if not model.architecture.labels:
            sums = {"task": model.head(features, targets)}
        else:
            logits = self._decisions(model.head(features).float()[model.tensor(batch.rows.in_order())], batch.lessons)
            sums = {"task": self._loss(logits, batch.answers, advice=False)}
            if self.distils:
                sums["distillation"] = self._loss(logits[model.tensor(batch.advised)], batch.advice, advice=True)
        if self.lm_weight:
            sums["language_model"] = self.lm_weight * (self.lm_head or model.head)(*model.pick(states, batch.following))
        return sums

    def _decisions(self, logits: Tensor, lessons: Sequence[Lesson]) -> Tensor:
        """[decisions, options], from the logits of the scored positions."""
        own = self.model.architecture
        if own.output == "spans":
            return self._in_rows(logits, [len(each.ids) for each in readings_of(lessons)]).mT.flatten(0, 1)
        if own.task in ("choice", "reward"):
            return self._in_rows(logits, [len(lesson.readings) for lesson in lessons])[..., 0]
        return logits.view(-1, 2, len(own.labels)).mean(1) if own.both_orders else logits

    def _in_rows(self, logits: Tensor, sizes: list[int]) -> Tensor:
        is_real = np.arange(max(sizes, default=0)) < np.array(sizes, int)[:, None]
        places = np.where(is_real, is_real.cumsum().reshape(is_real.shape), 0)
        return F.pad(logits, (0, 0, 1, 0), value=_NEVER)[self.model.tensor(places)]

    def _loss(self, logits: Tensor, wanted: Array, advice: bool) -> Tensor:
        """Against answers, or a teacher's logits. Both sides of those are softened, and the gradient keeps its size."""
        if not len(logits):
            return logits.sum()
        head, multi_label = self.model.head, self.model.architecture.multi_label
        targets = send(torch.from_numpy(wanted), logits.device)
        if isinstance(head, Scaled):
            return F.mse_loss(logits, targets.float(), reduction="sum") / head.spread**2
        if advice:
            logits, targets = logits[:, : targets.shape[1]] / TEMPERATURE, targets / TEMPERATURE
            targets = targets.sigmoid() if multi_label else targets.softmax(-1)
        loss = F.binary_cross_entropy_with_logits if multi_label else F.cross_entropy
        return loss(logits, targets, reduction="sum") * (TEMPERATURE**2 if advice else 1)

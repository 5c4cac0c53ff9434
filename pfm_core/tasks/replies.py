"""Have a chat model reply to prompts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pfm_core.tasks import dialogue
from pfm_core.tasks.conversations import Messages
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.metrics import Metric, mean
from pfm_core.tasks.seq2seq import budget, reserve
from pfm_core.tasks.settings import Asking
from pfm_core.tasks.task import Lesson, Prediction, column

if TYPE_CHECKING:
    from pfm_core.inference.scoring import Progress
    from pfm_core.models.model import Model
    from pfm_tokenizers.chat import Chat


def posed(model: "Model", chat: "Chat", examples: Examples, prompts: Sequence[Messages], own: Asking) -> list[Lesson]:
    """The prompts, with room for the replies."""
    return dialogue.prompted(chat, examples, prompts, model.architecture.context - reserve(model.architecture, own))


def write(
    model: "Model", chat: "Chat", examples: Examples, prompts: Sequence[Messages], own: Asking, progress: "Progress"
) -> list[Prediction]:
    from pfm_core.inference.generation import Sampling, has_ended, sample, text_of, usual_key

    lessons = posed(model, chat, examples, prompts, own)
    sampling = Sampling(budget(model.architecture, own), own.temperature or 0, stop=own.stop, seed=own.seed)
    asked = [each.readings[0].ids for each in lessons]
    keys = [usual_key(ids) + (repeats or 0) for ids, repeats in zip(asked, examples.get("repeats"), strict=True)]
    written = sample(model, asked, sampling, progress, keys=keys)
    return [
        {"prediction": text_of(model, lesson.readings[0].ids, new, own.stop), "length": len(new)}
        | {"stopped": has_ended(model, new, own.stop), "truncated": lesson.truncated}
        for lesson, new in zip(lessons, written, strict=True)
    ]


def habits(predictions: Sequence[Prediction]) -> dict[str, Metric]:
    """The replies' mean tokens, and the share that end by themselves."""
    return {name: mean(column(predictions, name)) for name in ("length", "stopped")}

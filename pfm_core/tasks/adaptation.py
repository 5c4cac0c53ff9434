"""What finetuning makes of a model, apart from its weights."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pfm_core.errors import Mistake, suggest
from pfm_core.models.architecture import Architecture
from pfm_core.tasks import CHATTING
from pfm_core.tasks.dialogue import Conversational
from pfm_core.tasks.examples import Examples
from pfm_core.tasks.labels import outputs_of
from pfm_core.tasks.layouts import LAYOUTS
from pfm_core.tasks.task import Trainable, task_of
from pfm_core.training.settings import Finetune

if TYPE_CHECKING:
    from pfm_tokenizers import Tokenizer


def trainable(settings: Finetune) -> Trainable:
    task = task_of(settings)
    assert isinstance(task, Trainable), "the settings admit no other"
    return task


def adapted(own: Architecture, train: Examples, settings: Finetune) -> Architecture:
    """Raises a `Mistake` if that model cannot be finetuned so."""
    if own.network == "ngram":
        raise Mistake("An n-gram model has no weights to finetune.")
    if settings.method in ("lora", "prompt") and not own.attends:
        raise Mistake(f"method: {settings.method} needs a Transformer. For {own.family}, choose full or frozen.")
    if settings.lm_loss and own.output != "next":
        raise Mistake(f"lm_loss: it needs a causal language model, and this {own.family} is {own.description}.")
    if settings.both_orders and not all(train.get("text_pair")):
        raise Mistake("both_orders: every example must be a pair. Set `columns.text_pair`.")
    usual = bool(settings.layout and LAYOUTS[settings.layout].symmetric and own.is_decoder)
    both_orders = usual if settings.both_orders is None else settings.both_orders
    new = replace(trainable(settings).adapt(own, train), both_orders=both_orders)
    if settings.metric and settings.metric not in (criteria := trainable(settings).criteria(new)):
        raise Mistake(
            f"metric: checkpoints cannot be chosen by '{settings.metric}'. {suggest(settings.metric, criteria)}"
        )
    return new


def templated(own: Architecture, tokenizer: "Tokenizer", train: Examples, settings: Finetune) -> "Tokenizer":
    """Given the model that the finetuning starts from. A decoder gets the template that its task needs."""
    from pfm_tokenizers.chat import with_template
    from pfm_tokenizers.templates import with_delimiters, with_prompt

    if isinstance(task := trainable(settings), Conversational):
        return with_template(tokenizer, task.needs_turns(train)) if own.is_plain_decoder else tokenizer
    if own.is_decoder and (own.task in (*CHATTING, "reward") or not (own.task or own.labels)):
        tokenizer = with_delimiters(tokenizer)
    return with_prompt(tokenizer, settings.prompt_tokens) if settings.method == "prompt" else tokenizer


def teachers_outputs(teacher: Architecture, student: Architecture, settings: Finetune) -> list[int]:
    """The teacher's output for each of the student's labels, if their names matter."""
    try:
        trainable(settings).refuse(teacher)
    except Mistake as error:
        raise Mistake(f"teacher: {error}") from None
    if settings.task not in ("classify", "tag"):
        return []
    known = outputs_of(teacher, student.labels)
    if teacher.multi_label != student.multi_label or set(student.labels) - known.keys():
        ours, theirs = (
            ", ".join(sorted(each.labels)[:20]) + " (multi-label)" * each.multi_label for each in (student, teacher)
        )
        raise Mistake(f"teacher: its labels are {theirs}, but the examples have {ours}.")
    return [known[label] for label in student.labels]

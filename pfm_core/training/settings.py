"""Settings of the training stages."""

import re
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, TypeAdapter, model_validator

from pfm_core.models.settings import Shape
from pfm_core.objectives.settings import Objective
from pfm_core.settings import Count, Location, ModelName, Settings
from pfm_core.tasks import CHATTING, TASKS
from pfm_core.tasks.settings import TaskFile


def parse_time(given: Any, otherwise: str = "not") -> timedelta:
    if isinstance(given, timedelta):
        return given
    match = re.fullmatch(r"(\d{1,9}\.?\d*) *(s|m|min|h|d)", str(given).strip())
    if not match or not float(match[1]):
        raise ValueError(f"'{given}' is {otherwise} a time such as 30s, 10m or 2h")
    return timedelta(seconds=float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[match[2][0]])


def _steps_or_time(given: Any) -> int | timedelta:
    steps = str(given).strip().isdecimal() and int(given)
    return steps or parse_time(given, "neither a number of steps nor")


def _share_or_tokens(given: Any) -> float | int:
    percent = re.fullmatch(r"(\d+\.?\d*) *%", str(given).strip())
    share = float(percent[1]) / 100 if percent else given
    if isinstance(share, int | float) and 0 <= share < 1:
        return float(share)
    try:
        return TypeAdapter(Count).validate_python(given)
    except ValueError:
        raise ValueError(f"'{given}' is neither a share below 100%, such as 80%, nor a count such as 2B") from None


def _share_or_file(given: Any) -> Any:
    if isinstance(given, str) and not re.fullmatch(r"[\d.]+ *%?", given.strip()):
        return given
    with suppress(ValueError):
        if (share := _share_or_tokens(float(given) if str(given)[-1] != "%" else given)) < 1:
            return float(share)
    raise ValueError(f"'{given}' is neither a file nor a share below 100%, such as 10%")


class Workers(Settings):
    min: PositiveInt = 1
    max: PositiveInt

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is more than max ({self.max})")
        return self


def _range(given: Any) -> Any:
    if given is None or isinstance(given, dict | Workers):
        return given
    if not str(given).isdecimal() or not int(given):
        raise ValueError(f"'{given}' is neither a number greater than 0 nor a range such as {{min: 2, max: 8}}")
    return {"min": given, "max": given}


class Placement(Settings):
    """How training runs, which changes only the rounding of what it computes, and so is in no cache key."""

    workers: Annotated[Workers | None, BeforeValidator(_range)] = None
    """Training processes, or `{min: 2, max: 8}` to follow the cluster's size. By default, pretraining gets one
    per GPU and finetuning gets one."""
    zero: Literal[0, 1, 2, 3] | None = None
    """The ZeRO stage; by default the lowest that fits. `offload`, and bf16 on several workers, get at least 1."""
    offload: bool | None = None
    """Keeps the optimiser's state, and under ZeRO 3 the weights, in the host's memory; by default, if need be."""
    activation_checkpointing: bool | None = None
    """Computes each block again in the backward pass, to save memory; by default, if need be."""
    micro_batch: PositiveInt | None = None
    """The most sequences or examples that a worker runs at once; by default, what is fastest and fits."""
    precision: Literal["fp32", "bf16", "fp8"] | None = None
    """By default bf16 where the hardware has units for it, though on a CPU only from a width of 128."""
    compile: bool | None = None
    """Whether to use `torch.compile`; by default, in a pretraining that should take over two minutes."""
    checkpoint_every: Annotated[int | timedelta, BeforeValidator(_steps_or_time)] = timedelta(minutes=5)
    """Steps, or a time such as `10m`."""
    stall_after: Annotated[timedelta, BeforeValidator(parse_time)] = timedelta(minutes=1)
    """Without progress for this long, and for ten times the longest pause so far, the workers are restarted."""
    log_every: PositiveInt = 1
    """Steps between lines of `metrics.jsonl`."""

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if self.precision == "fp8" and self.zero == 3:
            raise ValueError("fp8 layers hold on to their whole weights, which undoes zero: 3. Choose bf16, or zero: 2")
        return self


class Training(Placement):
    optimizer: Literal["muon", "adamw"] | None = None
    """For the blocks' matrices; all else gets AdamW. By default `muon` for a new model, and otherwise `adamw`."""
    learning_rate: Annotated[float, Field(gt=0)] | None = None
    """The peak rate of the blocks' matrices. The other parameters' rates keep their proportion to it."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """On the blocks' matrices: by default 0.1, and under Muon less for a width above 128."""


class Phase(Settings):
    after: Annotated[int | float, BeforeValidator(_share_or_tokens)]
    """Where the phase begins: a share of the run such as `80%`, or a count of tokens."""
    weights: dict[Annotated[str, Field(coerce_numbers_to_str=True)], Annotated[float, Field(ge=0)]]
    """By source, in place of its own `weight`. With 0, a source rests."""


class Pretrain(Training):
    origin: ModelName | None = Field(None, alias="from")
    """A folder or hub name to start from, with its tokenizer. Without `sources`, it is used as it is."""
    model: Shape = Shape()
    """The shape of a new model. With `from`, only `context` applies."""
    objective: Objective = Objective()
    tokens: Count | None = None
    """Input tokens to train on: by default 20 per parameter, but at most four passes over any source."""
    batch_tokens: Count | None = None
    """Tokens in a step, rounded down to whole sequences; by default it grows with `tokens`, up to 20 per parameter."""
    schedule: Literal["wsd", "cosine"] = "wsd"
    """`wsd` holds the rate, and lets it fall in a line over the second half of the steps."""
    phases: list[Phase] = []
    """Changes of the mixture, in order."""
    replay: float = Field(0.25, ge=0, lt=1)
    """Under `on_new_data: continue`, the share of the tokens that comes from old documents."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.origin and (fixed := sorted(self.model.model_fields_set - {"context"})):
            raise ValueError(f"`from` fixes the model's shape; leave out model.{fixed[0]}")
        if self.batch_tokens and self.batch_tokens < (self.model.context or 0):
            raise ValueError(f"batch_tokens ({self.batch_tokens}) is less than the context ({self.model.context})")
        if not self.origin:
            self.objective.settled(self.model.sketch())
        return self


class Finetune(Training, TaskFile):
    train: Location
    """The training examples."""
    origin: str = Field("pretrain", alias="from")
    """`pretrain`, or another finetune's name."""
    method: Literal["full", "frozen", "lora", "prompt"] = "full"
    """What is trained beside the task's head: all weights, none, low-rank adapters, or a soft prompt."""
    rank: PositiveInt = 16
    """Of `lora`'s adapters."""
    prompt_tokens: PositiveInt = 20
    """The length of `prompt`'s soft prompt."""
    epochs: Annotated[float, Field(gt=0)] | None = None
    """Passes over the examples: by default 2, or as 100 steps need up to 10, and for conversations up to 3."""
    steps: Count | None = None
    """In place of `epochs`. By default `ppo` and `grpo` take those of 100 rounds."""
    batch_size: Count = 32
    """Examples in a step, or prompts in a round."""
    samples: PositiveInt | None = None
    """Replies to each prompt of a round: by default 1 for `ppo`, and 8 for `grpo`."""
    updates: PositiveInt | None = None
    """Steps on a round's replies: by default 2 for `ppo`, and 1 for `grpo`."""
    max_kl: Annotated[float, Field(gt=0)] | None = None
    """The run fails once a round's replies have a higher mean KL, in nats; by default 10 and 1 for each token."""
    validation: Annotated[float | Location, BeforeValidator(_share_or_file)] | None = None
    """A file, or a share of `train` such as `10%`, on which the best checkpoint is chosen. By default a tenth of 1,000
    examples or more, but at most 1,000. With 0, the last weights are kept. By default `reward` always has one, and
    `ppo` and `grpo` have none."""
    validate_every: PositiveInt | None = None
    """Steps; by default each quarter of the run, or each epoch if that is sooner."""
    metric: str | None = None
    """By which checkpoints are compared; by default the task's first. `seq2seq` always goes by the loss."""
    patience: PositiveInt | None = None
    """Training stops after so many validations in a row that are worse than the best."""
    both_orders: bool | None = None
    """Reads a pair in both orders, and takes the mean; by default for decoders under the layouts `mrpc` and `stsb`."""
    lm_loss: float = Field(0, ge=0)
    """The weight of a decoder's language-model loss on the inputs. GPT-1's was 0.5."""
    teacher: ModelName | None = None
    """A model for the same task to distil: an earlier finetune's name, a folder or a hub name."""
    unlabeled: Location | None = None
    """Examples without answers, in the layout of `train`. The `teacher` labels them, or else a first round does."""
    confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    """The least with which such a label is used: by default 0.9, and for a teacher's 0."""

    @model_validator(mode="after")
    def _check_trainable(self) -> Self:
        if not TASKS[self.task].trains:
            raise ValueError(f"{self.task} is a task to evaluate on, not one to finetune for")
        for key, method in {"rank": "lora", "prompt_tokens": "prompt"}.items():
            if key in self.model_fields_set and self.method != method:
                raise ValueError(f"`{key}` needs `method: {method}`")
        if self.method == "frozen" and self.task in ("seq2seq", *CHATTING):
            raise ValueError(f"{self.task} adds no head, so `frozen` would train nothing. Choose lora")
        if self.task in ("reward", *CHATTING):
            self._check_conversational()
        if self.epochs and self.steps:
            raise ValueError("give `epochs` or `steps`, not both")
        if self.unlabeled and not self.teacher and self.task == "regress":
            raise ValueError("a number comes without a confidence, so for regress `unlabeled` needs a `teacher`")
        if self.patience and self.validation == 0:
            raise ValueError("`patience` needs a `validation`")
        return self

    def _check_conversational(self) -> None:
        if self.method == "prompt":
            raise ValueError("a chat template has no place for a soft prompt. Choose `method: lora`")
        if self.teacher or self.unlabeled:
            raise ValueError(f"{self.task} takes neither a `teacher` nor `unlabeled` examples")
        if self.task == "ppo" and not self.reward:
            raise ValueError("ppo needs a `reward`: a finetune with `task: reward`, a model, or a function")
        if self.task == "grpo" and self.samples == 1:
            raise ValueError("grpo compares the replies to a prompt, so it needs at least 2 `samples`")

"""The recipe: the settings of every stage, and how they must fit together."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, SecretStr, ValidationError, model_validator

from pfm_core.corpus.settings import Dedup, Exclude, Filter, Source
from pfm_core.errors import suggest
from pfm_core.models.families import FAMILIES
from pfm_core.settings import Count, Listed, Location, ModelName, Settings
from pfm_core.tasks import TASKS
from pfm_core.tasks.settings import Evaluate, TaskFile
from pfm_core.training.settings import Finetune, Pretrain
from pfm_flows.conditions import Condition
from pfm_tokenizers.specials import SPECIALS


def _name(name: str) -> str:
    if not name.replace("-", "").replace("_", "").isalnum() or len(name) > 100:
        raise ValueError(f"'{name}' cannot be a name: use up to 100 letters, digits, - and _")
    return name


Name = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_name)]


def _receiver(given: SecretStr) -> SecretStr:
    if not re.fullmatch(r"https?://\S+|\$\w+|[a-z0-9-]+/[a-z0-9-]+", given.get_secret_value()):
        raise ValueError("should be a URL, a $VARIABLE that holds one, or a Prefect block such as slack-webhook/team")
    return given


def _check_reward(stage: str, settings: TaskFile, models: list[str]) -> None:
    if (name := settings.reward) and "/" not in name and name not in models:
        raise ValueError(
            f"{stage}.reward: no finetune '{name}' comes before it. {suggest(name, models)} A folder is ./{name}"
        )


_Conditions = Annotated[list[Annotated[str, AfterValidator(lambda text: Condition.parse(text).text)]], Listed]

_TOKENIZER_OPTIONS: dict[str, dict[str, Any]] = {  # by kind, with their usual values
    "wordpiece": {"lowercase": False},
    "word": {"lowercase": False, "min_count": 2},
}


class Cluster(Settings):
    address: str = "local"
    """`local` starts Ray for the run, on this machine. Otherwise a Ray cluster's `host:port`, or `auto`."""


class Tokenizer(Settings):
    kind: Literal["bpe", "unigram", "byte-bpe", "wordpiece", "word"] | None = None
    """One of the [kinds](data.md#tokenizer); by default the family's."""
    vocab_size: Annotated[Count, Field(ge=300, le=1 << 20)] | None = None
    """By default from 1,024 to 32,768, growing with the corpus. For `word` it is a limit: by default twice that, and
    400,000 for `word2vec`, `glove` and `ngram`."""
    lowercase: bool | None = None
    """For `wordpiece` and `word`; by default only in `word2vec`, `glove`, `ngram` and `nnlm`."""
    min_count: PositiveInt | None = None
    """For `word`: a word that is seen less often is unknown. By default 2, and 5 for word vectors."""
    origin: ModelName | None = Field(None, alias="from")
    """A folder or hub name whose tokenizer to use instead of training one."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.origin and (others := [key for key, value in self if value is not None and key != "origin"]):
            raise ValueError(f"`from` fixes the vocabulary; leave out {others[0]}")
        return self


class Recipe(Settings):
    name: Name = "recipe"
    """Names the runs in the Prefect UI; by default the recipe file's name."""
    workspace: Location = Field("workspace", validate_default=True)
    """The folder or URL for everything that runs produce."""
    seed: int = Field(0, ge=0, lt=1 << 63)
    """Seeds the initial weights and the order of the batches."""
    cluster: Cluster = Cluster()
    sources: dict[Name, Source] = {}
    filter: Filter = Filter()
    dedup: Dedup = Dedup()
    exclude: Exclude = Exclude()
    tokenizer: Tokenizer = Tokenizer()
    pretrain: Pretrain = Pretrain()
    finetune: dict[Name, Finetune] = {}
    evaluate: dict[Name, Evaluate] = {}
    promote: _Conditions | None = None
    """[Conditions](operations.md#promotion) for the `production` alias, such as `mood.accuracy >= production - 1%`."""
    on_new_data: Literal["retrain", "continue", "data-only"] = "retrain"
    """Whether [new data](operations.md#new-data) makes a new model, trains production's on, or is only prepared."""
    notify: Annotated[SecretStr, AfterValidator(_receiver)] | None = None
    """Who [hears](operations.md#notifications) of failures, stalls and rejections: a webhook's URL, a `$VARIABLE` that
    holds one, or a Prefect block."""

    def filter_of(self, source: str) -> Filter:
        """The recipe's filter, with the keys that the source sets instead."""
        own = self.sources[source].filter
        if own is None:
            return self.filter
        shared = self.filter.model_dump(exclude_unset=True)
        if own.preset != self.filter.preset and "preset" in own.model_fields_set:
            shared.pop("thresholds", None)  # they belong to the other preset's rules
        return Filter.model_validate(shared | own.model_dump(exclude_unset=True))

    def tokenizer_in_force(self) -> dict[str, Any]:
        """The arguments for training one: the recipe's, and the family's for the rest but the size."""
        family, given = FAMILIES[self.pretrain.model.family], self.tokenizer.model_dump(exclude_none=True)
        kind = given.get("kind") or family.tokenizer.get("kind", "bpe")
        usual = _TOKENIZER_OPTIONS.get(kind, {})
        for key in given.keys() & {"lowercase", "min_count"} - usual.keys():
            raise ValueError(f"tokenizer.{key}: a tokenizer of the kind {kind} has no such setting")
        own = {key: family.tokenizer.get(key, value) for key, value in usual.items()}
        return {"kind": kind, "specials": family.specials, **own, **given}

    def subject_of(self, evaluation: str) -> str:
        """The model that an evaluation scores: `pretrain`, or a finetune's name."""
        settings, namesake = self.evaluate[evaluation], self.finetune.get(evaluation)
        return settings.of or (evaluation if namesake and namesake.task == settings.task else "pretrain")

    @model_validator(mode="after")
    def _check_links(self) -> Self:
        if not self.sources and not self.pretrain.origin:
            raise ValueError("`sources` is missing. Name at least one, as in `sources: {docs: my-folder/}`")
        if self.pretrain.origin and self.tokenizer != Tokenizer():
            raise ValueError("tokenizer: `pretrain.from` brings its own tokenizer; leave this section out")
        for name in self.sources:
            try:
                self.filter_of(name).check_thresholds()
            except ValueError as error:
                cause = error.errors()[0]["ctx"]["error"] if isinstance(error, ValidationError) else error
                raise ValueError(f"{f'sources.{name}.' if self.sources[name].filter else ''}filter: {cause}") from None
        for number, phase in enumerate(self.pretrain.phases):
            for name in phase.weights.keys() - self.sources.keys():
                hint = suggest(name, self.sources)
                raise ValueError(f"pretrain.phases.{number}.weights: there is no source '{name}'. {hint}")
        models = ["pretrain"]
        for name, finetune in self.finetune.items():
            if name == "pretrain":
                raise ValueError("finetune.pretrain: that name is the pretrained model's; choose another")
            if finetune.origin not in models:
                hint = suggest(finetune.origin, models)
                raise ValueError(f"finetune.{name}.from: no model '{finetune.origin}' comes before it. {hint}")
            if finetune.teacher in self.finetune.keys() - set(models):
                raise ValueError(f"finetune.{name}.teacher: '{finetune.teacher}' must come before it")
            _check_reward(f"finetune.{name}", finetune, models)
            models.append(name)
        for name, evaluation in self.evaluate.items():
            _check_reward(f"evaluate.{name}", evaluation, models)
            for key, model in {"of": self.subject_of(name), "against": evaluation.against}.items():
                if model and model not in models:
                    raise ValueError(f"evaluate.{name}.{key}: there is no model '{model}'. {suggest(model, models)}")
        return self

    @model_validator(mode="after")
    def _check_family(self) -> Self:
        own, settings = self.pretrain.model.sketch(), self.tokenizer_in_force()
        if own.reads_words and settings["kind"] != "word":
            raise ValueError(f"tokenizer.kind: {own.family} needs `word`. Leave it out")
        if settings.get("vocab_size", 1024) < (least := 290 + len(SPECIALS[settings["specials"]].tokens)):
            raise ValueError(f"tokenizer.vocab_size: with its special tokens, {own.family} needs at least {least}")
        if self.on_new_data == "continue" and not own.is_neural:
            raise ValueError(f"on_new_data: a {own.family} model cannot be trained on. Choose `retrain`")
        return self

    @model_validator(mode="after")
    def _check_conditions(self) -> Self:
        metrics = {"pretrain": ("bits_per_byte",)} if self.sources else dict[str, tuple[str, ...]]()
        metrics |= {name: TASKS[evaluation.task].metrics for name, evaluation in self.evaluate.items()}
        scores = [f"{name}.{metric}" for name in metrics for metric in metrics[name]]
        for condition in map(Condition.parse, self.promote or ()):
            if condition.score not in scores:
                raise ValueError(f"promote: there is no score '{condition.score}'. {suggest(condition.score, scores)}")
        return self

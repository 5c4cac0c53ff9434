"""A family is a configuration of a network, how it is pretrained, and its names in a Hugging Face folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture

if TYPE_CHECKING:
    from pfm_tokenizers import Tokenizer

Keys = Mapping[str, Any]

_CLASSES = {"labels": "ForSequenceClassification", "tags": "ForTokenClassification", "spans": "ForQuestionAnswering"}
_HEADS = {"tags": {"classifier": "head"}, "spans": {"qa_outputs": "head"}}  # unless a family has other names
_OF_TASKS = ("task", "both_orders", "abstains")  # fields that `transformers` has no key for


@dataclass(frozen=True)
class Form:
    """How they store a tensor, if not as we do."""

    transposed: bool = False
    shape: tuple[int, ...] | None = None
    factor: float = 1


@dataclass(frozen=True)
class Family:
    name: str
    traits: Keys  # fields of `Architecture` that a new model gets
    versions: Mapping[str, Keys] = field(default_factory=dict)  # more of them; the first is the default

    objectives: tuple[str, ...] = ("causal",)  # the first is the default
    options: Keys = field(default_factory=dict)  # of the objective, where they are not its usual ones
    tokenizer: Keys = field(default_factory=dict)  # the defaults of its settings
    specials: str = "gpt"  # in `pfm_tokenizers.specials.SPECIALS`
    new: bool = True  # whether we make models of it, and don't only load them

    # Without the rest, `transformers` lacks the family, and its folders have our own names.
    model_type: str = ""  # in config.json, if not the family's name
    classes: Mapping[str, str] = field(default_factory=dict)  # in `transformers`, by the architecture's output
    config: Mapping[str, str] = field(default_factory=dict)  # key in config.json: field of `Architecture`
    fixed: Keys = field(default_factory=dict)  # keys in config.json of which we implement only this value
    defaults: Keys = field(default_factory=dict)  # of keys that a config.json may leave out
    written: Keys = field(default_factory=dict)  # keys that we write but need not read
    read: Callable[[Keys], Keys] = lambda config: {}  # fields that are no single key; raises ValueError
    write: Callable[[Architecture], Keys] = lambda architecture: {}  # keys that are no single field
    trunk: str = ""  # the prefix of `modules`
    trunks: Mapping[str, str] = field(default_factory=dict)  # another, by the architecture's output
    modules: Mapping[str, str] = field(default_factory=dict)  # theirs: ours, or several as one; # is the layer
    heads: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # likewise, by the architecture's output
    forms: Callable[[Architecture], Mapping[str, Form]] = lambda architecture: {}  # by a pattern of their names
    aliases: Mapping[str, str] = field(default_factory=dict)  # a regular expression for other names: theirs
    optional: tuple[str, ...] = ()  # tensors that are zero if a folder lacks them
    decoder_start: Callable[["Tokenizer"], int] = lambda tokenizer: tokenizer.pad_id

    def architecture(self, **shape: Any) -> Architecture:
        """A model of this family, in which what `shape` leaves out follows from the width."""
        given = {**self.traits, **{name: value for name, value in shape.items() if value is not None}}
        given = {name: value(given) if callable(value) else value for name, value in given.items()}
        width = given["width"]
        # A gated MLP has three matrices, so 8/3 of the width costs what 4 does with two.
        mlp_width = -(-8 * width // (3 * 32)) * 32 if given.get("gated", True) else 4 * width
        derived = {"kv_heads": given["heads"], "head_width": width // given["heads"], "mlp_width": mlp_width}
        return Architecture(family=self.name, **derived | given)

    def names(self, architecture: Architecture) -> dict[str, str]:
        prefix, heads = self.trunks.get(architecture.output, self.trunk), {**_HEADS, **self.heads}
        trunk = {f"{prefix}.{theirs}".lstrip("."): ours for theirs, ours in self.modules.items()}
        return trunk | dict(heads.get(architecture.output, {}))

    def read_config(self, config: Keys, model: str) -> Architecture:
        if not self.modules:
            own = Architecture(**config["architecture"])
            return replace(own, labels=tuple(own.labels))
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        config = {**self.defaults, **config, **rope}
        config["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
        try:
            require(config, {**self.fixed, "rope_type": "default"})
            fields = {ours: config.get(key) for key, ours in self.config.items()}
            special = self.read(config)
            architecture = replace(self.architecture(**{**fields, **special}), **special)
        except ValueError as error:
            raise Mistake(f"{model} has {error}.") from None
        except (KeyError, TypeError) as error:
            raise Mistake(f"{model}: its config.json does not give the whole shape ({error}).") from None

        named = "".join(config.get("architectures") or ())
        outputs = [output for output, name in self.classes.items() if name and name == named]
        outputs += [config["pfm_output"]] if "pfm_output" in config else []
        of_task = {name: config[f"pfm_{name}"] for name in _OF_TASKS if f"pfm_{name}" in config}
        if outputs and outputs[0] in _CLASSES:
            names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
            labels = tuple(str(names[str(index)]) for index in range(len(names)))
            multi_label = config.get("problem_type") == "multi_label_classification"
            return architecture.for_output(outputs[0], labels, multi_label=multi_label, **of_task)
        # An encoder's head has weights of its own, which a folder made for something else lacks.
        headless = architecture.transform and not named.endswith("ForPreTraining")
        return replace(architecture, output=[*outputs, "states" if headless else architecture.output][0], **of_task)

    def write_config(self, architecture: Architecture) -> dict[str, Any]:
        names = {"model_type": self.model_type or self.name, "pfm_family": self.name}
        if not self.modules:
            return names | {"architecture": architecture.choices()}
        its_class = self.classes.get(architecture.output) or self.classes["labels"].partition("For")[0] + "Model"
        config = {
            **names,
            "architectures": [
                its_class.replace("MaskedLM", "PreTraining") if architecture.sentence_head else its_class
            ],
            **{key: getattr(architecture, ours) for key, ours in self.config.items()},
            **self.fixed,
            **self.written,
            **self.write(architecture),
            **{f"pfm_{name}": value for name in _OF_TASKS if (value := getattr(architecture, name))},
        }
        if architecture.labels:
            config["id2label"] = {str(index): label for index, label in enumerate(architecture.labels)}
            config["label2id"] = {label: index for index, label in enumerate(architecture.labels)}
            config |= {} if self.classes[architecture.output] else {"pfm_output": architecture.output}
        if architecture.multi_label or len(architecture.labels) == 1:
            config["problem_type"] = "multi_label_classification" if architecture.multi_label else "regression"
        return config


def require(config: Keys, fixed: Keys) -> None:
    for key, value in fixed.items():
        if config.get(key, value) != value:
            raise ValueError(f"{key}: {config[key]}, but pfm implements only {key}: {value}")


def classes(stem: str, **by_output: str) -> dict[str, str]:
    """An empty name says that `transformers` has no class for that output, and so loads only the trunk."""
    return {output: name and stem + name for output, name in (_CLASSES | by_output).items()}

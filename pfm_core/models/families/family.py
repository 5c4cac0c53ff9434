"""A family is a configuration of the Transformer, and its names in a Hugging Face folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pfm_core.errors import Mistake
from pfm_core.models.architecture import Architecture


@dataclass(frozen=True)
class Family:
    name: str  # `model_type` in config.json
    classes: tuple[str, str]  # in `transformers`: the language model, and the classifier
    traits: Mapping[str, Any]  # fields of `Architecture` that a new model gets
    config: Mapping[str, str]  # key in config.json: field of `Architecture`
    fixed: Mapping[str, Any]  # keys in config.json of which we implement only this value
    trunk: str  # the prefix of all weights but the head's
    modules: Mapping[str, str]  # their module: ours, or several of ours that they store as one; # is the layer
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of keys that a config.json may leave out
    written: Mapping[str, Any] = field(default_factory=dict)  # keys that we write but need not read
    transposed: bool = False  # whether they store the blocks' matrices as [in, out]

    def architecture(self, **shape: Any) -> Architecture:
        """A model of this family, in which what `shape` leaves out follows from the width."""
        given = {**self.traits, **{name: value for name, value in shape.items() if value is not None}}
        width = given["width"]
        # A gated MLP has three matrices, so 8/3 of the width costs what 4 does with two.
        mlp_width = -(-8 * width // (3 * 32)) * 32 if given.get("gated", True) else 4 * width
        derived = {"kv_heads": given["heads"], "head_width": width // given["heads"], "mlp_width": mlp_width}
        return Architecture(family=self.name, **derived | given)

    def read_config(self, config: Mapping[str, Any], model: str) -> Architecture:
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        config = {**self.defaults, **config, **rope}
        config["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
        for key, value in {**self.fixed, "rope_type": "default"}.items():
            if config.get(key, value) != value:
                raise Mistake(f"{model} has {key}: {config[key]}, but pfm implements only {key}: {value}.")
        labels: tuple[str, ...] = ()
        if self.classes[1] in (config.get("architectures") or ()):
            names = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
            labels = tuple(names[str(index)] for index in range(len(names)))
        return self.architecture(labels=labels, **{ours: config.get(key) for key, ours in self.config.items()})

    def write_config(self, architecture: Architecture) -> dict[str, Any]:
        config = {
            "model_type": self.name,
            "architectures": [self.classes[bool(architecture.labels)]],
            **{key: getattr(architecture, ours) for key, ours in self.config.items()},
            **self.fixed,
            **self.written,
        }
        if architecture.labels:
            config["id2label"] = {str(index): label for index, label in enumerate(architecture.labels)}
            config["label2id"] = {label: index for index, label in enumerate(architecture.labels)}
        return config

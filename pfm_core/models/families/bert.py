"""BERT (Devlin et al., 2019), and the encoders that keep its block."""

from dataclasses import replace

from pfm_core.models.families.family import Family, classes
from pfm_core.models.families.gpt import CLASSIC

_INPUTS = {
    "embeddings.word_embeddings": "embedding",
    "embeddings.position_embeddings": "position_embedding",
    "embeddings.token_type_embeddings": "segment_embedding",
    "embeddings.LayerNorm": "embedding_norm",
}


def _blocks(prefix: str, *names: str) -> dict[str, str]:
    attention = [f"attention.{part}" for part in ("query", "key", "value", "out")]
    ours = [*attention, "attention_norm", "mlp.up", "mlp.out", "mlp_norm"]
    return {f"{prefix}.{theirs}": f"blocks.#.{part}" for theirs, part in zip(names, ours, strict=True)}


def _masked_head(dense: str, norm: str, bias: str) -> dict[str, str]:
    return {dense: "transform.linear", norm: "transform.norm", bias: "head.bias"}


_LAYERS = _blocks(
    "encoder.layer.#",
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)
_TWO_LAYER_CLASSIFIER = {"classifier.dense": "pooler.linear", "classifier.out_proj": "head"}

BERT = Family(
    name="bert",
    traits={
        **CLASSIC,
        "causal": False,
        "segments": 2,
        "embedding_norm": True,
        "post_norm": True,
        "norm_eps": 1e-12,
        "activation": "gelu",
        "output": "masked",
        "transform": True,
        "head_bias": True,
        "pooling": "cls",
        "pooler": "tanh",
    },
    objectives=("nsp", "mlm", "sop", "span-boundary"),
    tokenizer={"kind": "wordpiece"},
    specials="bert",
    classes=classes("Bert", masked="ForMaskedLM"),
    config={
        "vocab_size": "vocab_size",
        "num_hidden_layers": "layers",
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "intermediate_size": "mlp_width",
        "max_position_embeddings": "context",
        "type_vocab_size": "segments",
        "layer_norm_eps": "norm_eps",
    },
    fixed={
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "tie_word_embeddings": True,
    },
    written={"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    trunk="bert",
    modules={**_INPUTS, **_LAYERS, "pooler.dense": "pooler.linear"},
    heads={
        "masked": {
            **_masked_head(*(f"cls.predictions.{name}" for name in ("transform.dense", "transform.LayerNorm", "bias"))),
            "cls.seq_relationship": "sentence_head",
        },
        "labels": {"classifier": "head"},
    },
    aliases={r"\.decoder\.bias$": ".bias"},  # which `transformers` prefers where a folder has both
)

# Joshi et al., 2020
SPANBERT = replace(
    BERT,
    name="spanbert",
    objectives=("span-boundary", "mlm", "nsp", "sop"),
    options={"whole_word": True, "spans": "geometric"},
    model_type="bert",
)

# Liu et al., 2019. Its positions begin after the id of its padding token.
ROBERTA = replace(
    BERT,
    name="roberta",
    traits={**BERT.traits, "segments": 1, "position_offset": 2, "norm_eps": 1e-5},
    objectives=("mlm", "span-boundary"),
    tokenizer={"kind": "byte-bpe"},
    specials="roberta",
    classes=classes("Roberta", masked="ForMaskedLM"),
    fixed={**BERT.fixed, "pad_token_id": 1},
    read=lambda config: {"context": config["max_position_embeddings"] - 2},
    write=lambda own: {"max_position_embeddings": own.context + 2},
    trunk="roberta",
    modules={**_INPUTS, **_LAYERS},
    heads={
        "masked": _masked_head("lm_head.dense", "lm_head.layer_norm", "lm_head.bias"),
        "labels": _TWO_LAYER_CLASSIFIER,
    },
)

XLM_ROBERTA = replace(
    ROBERTA, name="xlm-roberta", tokenizer={"kind": "unigram"}, classes=classes("XLMRoberta", masked="ForMaskedLM")
)

# Lan et al., 2020
ALBERT = replace(
    BERT,
    name="albert",
    traits={
        **BERT.traits,
        "shared": True,
        "embedding_width": lambda shape: min(128, shape["width"] // 2),
        "activation": "gelu_new",
    },
    objectives=("sop", "mlm", "nsp", "span-boundary"),
    options={"whole_word": True, "spans": "n-gram"},
    tokenizer={"kind": "unigram"},
    classes=classes("Albert", masked="ForMaskedLM"),
    config={**BERT.config, "embedding_size": "embedding_width", "hidden_act": "activation"},
    fixed={"num_hidden_groups": 1, "inner_group_num": 1, "tie_word_embeddings": True},
    trunk="albert",
    modules={
        **_INPUTS,
        "encoder.embedding_hidden_mapping_in": "projection",
        **_blocks(
            "encoder.albert_layer_groups.#.albert_layers.0",
            *(f"attention.{name}" for name in ("query", "key", "value", "dense", "LayerNorm")),
            *("ffn", "ffn_output", "full_layer_layer_norm"),
        ),
        "pooler": "pooler.linear",
    },
    heads={
        "masked": {
            **_masked_head("predictions.dense", "predictions.LayerNorm", "predictions.bias"),
            "sop_classifier.classifier": "sentence_head",
        },
        "labels": {"classifier": "head"},
    },
)

# Clark et al., 2020. Its embedding is projected only if it has another width.
ELECTRA = replace(
    BERT,
    name="electra",
    traits={**BERT.traits, "output": "replaced", "pooler": "gelu"},
    objectives=("rtd", "mlm", "span-boundary"),
    classes=classes("Electra", replaced="ForPreTraining", masked="ForMaskedLM"),
    read=lambda config: {
        "embedding_width": size if (size := config["embedding_size"]) != config["hidden_size"] else None
    },
    write=lambda own: {"embedding_size": own.token_width},
    trunk="electra",
    modules={**_INPUTS, "embeddings_project": "projection", **_LAYERS},
    heads={
        "replaced": {
            "discriminator_predictions.dense": "transform.linear",
            "discriminator_predictions.dense_prediction": "head",
        },
        "masked": _masked_head(
            "generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head.bias"
        ),
        "labels": _TWO_LAYER_CLASSIFIER,
    },
)

# Sanh et al., 2019
DISTILBERT = replace(
    BERT,
    name="distilbert",
    traits={**BERT.traits, "segments": 0, "pooler": "relu"},
    objectives=("mlm", "span-boundary"),
    classes=classes("DistilBert", masked="ForMaskedLM"),
    config={
        "vocab_size": "vocab_size",
        "n_layers": "layers",
        "dim": "width",
        "n_heads": "heads",
        "hidden_dim": "mlp_width",
        "max_position_embeddings": "context",
    },
    fixed={"activation": "gelu", "tie_word_embeddings": True},
    written={"dropout": 0.0, "attention_dropout": 0.0},
    trunk="distilbert",
    modules={
        **_INPUTS,
        **_blocks(
            "transformer.layer.#",
            *(f"attention.{name}_lin" for name in ("q", "k", "v", "out")),
            *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
        ),
    },
    heads={
        "masked": _masked_head("vocab_transform", "vocab_layer_norm", "vocab_projector.bias"),
        "labels": {"pre_classifier": "pooler.linear", "classifier": "head"},
    },
)

"""ModernBERT (Warner et al., 2024): rotary positions, GeGLU, no biases, and a window in two layers of three."""

from typing import Any

from pfm_core.models.architecture import Architecture
from pfm_core.models.families.family import Family, Keys, classes, require


def _kinds(layers: int, global_every: int) -> list[str]:
    return ["sliding_attention" if layer % global_every else "full_attention" for layer in range(layers)]


def _read(config: Keys) -> dict[str, Any]:
    layers = config["num_hidden_layers"]
    kinds = config.get("layer_types") or _kinds(layers, config["global_attn_every_n_layers"])
    every = [*kinds[1:], "full_attention"].index("full_attention") + 1
    require(config, {"layer_types": _kinds(layers, every)})
    wide, local = (config.get(kind, {}) for kind in ("full_attention", "sliding_attention"))
    require(wide, {"rope_type": "default"})
    theta = wide.get("rope_theta", config["global_rope_theta"])
    return {
        "window": config["local_attention"] // 2,
        "global_every": every if every < layers else max(every, config["global_attn_every_n_layers"]),
        "rope_theta": theta,
        "local_rope_theta": local.get("rope_theta", config["local_rope_theta"]) or theta,
    }


def _write(own: Architecture) -> dict[str, Any]:
    return {"local_attention": 2 * (own.window or 0), "cls_token_id": None, "sep_token_id": None}


_TRANSFORM = {"head.dense": "transform.linear", "head.norm": "transform.norm"}

MODERNBERT = Family(
    name="modernbert",
    traits={
        "causal": False,
        "embedding_norm": True,
        "rope_theta": 160_000.0,
        "window": 64,
        "global_every": 3,
        "local_rope_theta": 10_000.0,
        "norm": "layer",
        "norm_eps": 1e-5,
        "activation": "gelu",
        "output": "masked",
        "tied": True,
        "transform": True,
        "head_bias": True,
        "pooling": "mean",
    },
    objectives=("mlm", "span-boundary"),
    options={"rate": 0.3},
    tokenizer={"kind": "byte-bpe"},
    specials="bert",
    classes=classes("ModernBert", masked="ForMaskedLM"),
    config={
        "vocab_size": "vocab_size",
        "num_hidden_layers": "layers",
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "intermediate_size": "mlp_width",
        "max_position_embeddings": "context",
        "global_attn_every_n_layers": "global_every",
        "global_rope_theta": "rope_theta",
        "local_rope_theta": "local_rope_theta",
        "norm_eps": "norm_eps",
        "classifier_pooling": "pooling",
    },
    fixed={
        **dict.fromkeys(("hidden_activation", "classifier_activation"), "gelu"),
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
        **dict.fromkeys(("decoder_bias", "tie_word_embeddings"), True),
    },
    defaults={
        "classifier_pooling": "cls",
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
    },
    read=_read,
    write=_write,
    trunk="model",
    modules={
        "embeddings.tok_embeddings": "embedding",
        "embeddings.norm": "embedding_norm",
        "layers.#.attn_norm": "blocks.#.attention_norm",
        "layers.#.attn.Wqkv": "blocks.#.attention.query blocks.#.attention.key blocks.#.attention.value",
        "layers.#.attn.Wo": "blocks.#.attention.out",
        "layers.#.mlp_norm": "blocks.#.mlp_norm",
        "layers.#.mlp.Wi": "blocks.#.mlp.gate blocks.#.mlp.up",
        "layers.#.mlp.Wo": "blocks.#.mlp.out",
        "final_norm": "norm",
    },
    heads={
        "masked": {**_TRANSFORM, "decoder.bias": "head.bias"},
        **{output: {**_TRANSFORM, "classifier": "head"} for output in ("labels", "tags", "spans")},
    },
)

"""T5 (Raffel et al., 2020). Version 1.1 gates its MLP, and has a head apart from the embedding."""

from typing import Any

from pfm_core.models.architecture import Architecture
from pfm_core.models.families.bart import CLASSIFIER
from pfm_core.models.families.family import Family, Form, Keys, classes, require

_VERSIONS = {
    "1.1": {"gated": True, "activation": "gelu_new", "tied": False},
    "1.0": {"gated": False, "activation": "relu", "tied": True},
}


def _stack(theirs: str, ours: str, attentions: dict[str, str]) -> dict[str, str]:
    block = {}
    for place, (their_attention, attention) in enumerate(attentions.items()):
        block[f"{place}.layer_norm"] = f"{attention}_norm"
        for part in ("query", "key", "value", "out"):
            block[f"{place}.{their_attention}.{part[0]}"] = f"{attention}.{part}"
    mlp = {"layer_norm": "mlp_norm", "DenseReluDense.wo": "mlp.out"}
    mlp |= {"DenseReluDense.wi_0": "mlp.gate", "DenseReluDense.wi_1": "mlp.up"}
    block |= {f"{len(attentions)}.{name}": part for name, part in mlp.items()}
    return {
        f"{theirs}.block.0.layer.0.SelfAttention.relative_attention_bias": f"{ours}position_bias",
        **{f"{theirs}.block.#.layer.{name}": f"{ours}blocks.#.{part}" for name, part in block.items()},
        f"{theirs}.final_layer_norm": f"{ours}norm",
    }


class _T5(Family):
    def names(self, architecture: Architecture) -> dict[str, str]:
        names = super().names(architecture).items()
        return {theirs if architecture.gated else theirs.replace("wi_1", "wi"): ours for theirs, ours in names}


def _read(config: Keys) -> dict[str, Any]:
    gated = config["feed_forward_proj"].startswith("gated")
    require(config, {"feed_forward_proj": "gated-gelu" if gated else "relu"})
    return {
        **_VERSIONS["1.1" if gated else "1.0"],
        "layers": config.get("num_decoder_layers") or config["num_layers"],
        # transformers 5 calls every T5 tied, and says by this key whether it is.
        "tied": config.get("scale_decoder_outputs", config["tie_word_embeddings"]),
    }


def _forms(own: Architecture) -> dict[str, Form]:
    """T5 doesn't scale its scores, but does scale a tied head's input. We fold both into the weights."""
    scaled = own.width**0.5 if own.tied and not own.labels else 1
    return {"*.q.weight": Form(factor=own.head_width**-0.5), "*decoder.final_layer_norm.weight": Form(factor=scaled)}


T5 = _T5(
    name="t5",
    traits={
        "network": "encoder-decoder",
        "encoder_layers": lambda shape: shape["layers"],
        "positions": "buckets",
        "output": "sequence",
        "pooler": "tanh",
    },
    versions=_VERSIONS,
    objectives=("span-corruption", "denoise"),
    tokenizer={"kind": "unigram"},
    specials="t5",
    classes=classes("T5", sequence="ForConditionalGeneration", tags=""),
    config={
        "vocab_size": "vocab_size",
        "num_decoder_layers": "layers",
        "num_layers": "encoder_layers",
        "d_model": "width",
        "num_heads": "heads",
        "d_kv": "head_width",
        "d_ff": "mlp_width",
        "n_positions": "context",
        "layer_norm_epsilon": "norm_eps",
        "tie_word_embeddings": "tied",
    },
    fixed={"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128},
    defaults={"n_positions": 512, "feed_forward_proj": "relu", "tie_word_embeddings": True},
    written={"dropout_rate": 0.0},
    read=_read,
    write=lambda own: {"feed_forward_proj": "gated-gelu" if own.gated else "relu"},
    trunk="transformer",
    trunks=dict.fromkeys(("sequence", "tags", "spans"), ""),
    modules={
        "shared": "embedding",
        **_stack("encoder", "encoder.", {"SelfAttention": "attention"}),
        **_stack("decoder", "", {"SelfAttention": "attention", "EncDecAttention": "cross"}),
    },
    heads={"sequence": {"lm_head": "head"}, "labels": CLASSIFIER},
    forms=_forms,
    aliases={r"^\w+\.embed_tokens\.": "shared."},
)

"""BART (Lewis et al., 2020): BERT's block in an encoder and a decoder."""

from typing import Any

from pfm_core.models.families.family import Family, Form, Keys, classes, require
from pfm_core.models.families.gpt import CLASSIC

_LAYER = {
    **{f"self_attn.{ours[0]}_proj": f"attention.{ours}" for ours in ("query", "key", "value")},
    "self_attn.out_proj": "attention.out",
    "self_attn_layer_norm": "attention_norm",
    **{f"encoder_attn.{ours[0]}_proj": f"cross.{ours}" for ours in ("query", "key", "value")},
    "encoder_attn.out_proj": "cross.out",
    "encoder_attn_layer_norm": "cross_norm",
    "fc1": "mlp.up",
    "fc2": "mlp.out",
    "final_layer_norm": "mlp_norm",
}
_STACK = {
    "embed_positions": "position_embedding",
    "layernorm_embedding": "embedding_norm",
    **{f"layers.#.{theirs}": f"blocks.#.{ours}" for theirs, ours in _LAYER.items()},
}
CLASSIFIER = {"classification_head.dense": "pooler.linear", "classification_head.out_proj": "head"}


def _read(config: Keys) -> dict[str, Any]:
    require(config, {f"encoder_{key}": config[f"decoder_{key}"] for key in ("attention_heads", "ffn_dim")})
    return {}


BART = Family(
    name="bart",
    traits={
        **CLASSIC,
        "network": "encoder-decoder",
        "encoder_layers": lambda shape: shape["layers"],
        "position_offset": 2,
        "embedding_norm": True,
        "post_norm": True,
        "activation": "gelu",
        "output": "sequence",
        "head_bias": True,
        "pooler": "tanh",
    },
    objectives=("denoise",),
    tokenizer={"kind": "byte-bpe"},
    specials="roberta",
    classes=classes("Bart", sequence="ForConditionalGeneration", tags=""),
    config={
        "vocab_size": "vocab_size",
        "decoder_layers": "layers",
        "encoder_layers": "encoder_layers",
        "d_model": "width",
        "encoder_attention_heads": "heads",
        "decoder_attention_heads": "heads",
        "encoder_ffn_dim": "mlp_width",
        "decoder_ffn_dim": "mlp_width",
        "max_position_embeddings": "context",
    },
    fixed={"activation_function": "gelu", "scale_embedding": False, "tie_word_embeddings": True},
    written={"dropout": 0.0},
    read=_read,
    trunk="model",
    modules={
        "shared": "embedding",
        **{f"encoder.{theirs}": f"encoder.{ours}" for theirs, ours in _STACK.items()},
        **{f"decoder.{theirs}": ours for theirs, ours in _STACK.items()},
    },
    heads={"sequence": {"final_logits_bias": "head.bias"}, "labels": CLASSIFIER},
    forms=lambda own: {"final_logits_bias": Form(shape=(1, own.vocab_size))},
    aliases={r"^(\w+\.embed_tokens|lm_head)\.": "shared."},
    optional=("final_logits_bias",),
    decoder_start=lambda tokenizer: tokenizer.eos_id,
)

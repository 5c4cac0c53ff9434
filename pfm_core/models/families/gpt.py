"""GPT-2 and GPT-1 (Radford et al., 2019 and 2018): learned positions, LayerNorm, GELU and biases."""

from dataclasses import replace

from pfm_core.models.families.family import Family, Form, classes

# The block of the original Transformer, but for where its norms stand.
CLASSIC = {"positions": "learned", "norm": "layer", "norm_eps": 1e-5, "gated": False, "bias": True, "tied": True}

_BLOCKS = {
    "h.#.ln_1": "blocks.#.attention_norm",
    "h.#.attn.c_attn": "blocks.#.attention.query blocks.#.attention.key blocks.#.attention.value",
    "h.#.attn.c_proj": "blocks.#.attention.out",
    "h.#.ln_2": "blocks.#.mlp_norm",
    "h.#.mlp.c_fc": "blocks.#.mlp.up",
    "h.#.mlp.c_proj": "blocks.#.mlp.out",
}
_CONFIG = {
    "vocab_size": "vocab_size",
    "n_layer": "layers",
    "n_embd": "width",
    "n_head": "heads",
    "n_positions": "context",
    "layer_norm_epsilon": "norm_eps",
    "tie_word_embeddings": "tied",
}
DECODER_HEADS = {"next": {"lm_head": "head"}, "labels": {"score": "head"}}

GPT2 = Family(
    name="gpt2",
    traits={**CLASSIC, "activation": "gelu_new"},
    classes=classes("GPT2", next="LMHeadModel"),
    config={**_CONFIG, "n_inner": "mlp_width"},
    fixed={"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    written={"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    trunk="transformer",
    modules={"wte": "embedding", "wpe": "position_embedding", **_BLOCKS, "ln_f": "norm"},
    heads=DECODER_HEADS,
    forms=lambda architecture: {"*.c_*.weight": Form(transposed=True)},
)

GPT1 = replace(
    GPT2,
    name="gpt1",
    traits={**GPT2.traits, "post_norm": True},
    model_type="openai-gpt",
    classes=classes("OpenAIGPT", next="LMHeadModel", tags="", spans=""),
    config=_CONFIG,
    fixed={"afn": "gelu"},
    modules={"tokens_embed": "embedding", "positions_embed": "position_embedding", **_BLOCKS},
)

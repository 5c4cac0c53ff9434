"""GPT-2 (Radford et al., 2019): learned positions, LayerNorm, GELU and biases."""

from pfm_core.models.families.family import Family

GPT2 = Family(
    name="gpt2",
    classes=("GPT2LMHeadModel", "GPT2ForSequenceClassification"),
    traits={
        "positions": "learned",
        "norm": "layer",
        "norm_eps": 1e-5,
        "activation": "gelu_new",
        "gated": False,
        "bias": True,
        "tied": True,
    },
    config={
        "vocab_size": "vocab_size",
        "n_layer": "layers",
        "n_embd": "width",
        "n_head": "heads",
        "n_inner": "mlp_width",
        "n_positions": "context",
        "layer_norm_epsilon": "norm_eps",
        "tie_word_embeddings": "tied",
    },
    fixed={"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    written={"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    trunk="transformer",
    transposed=True,
    modules={
        "wte": "embedding",
        "wpe": "position_embedding",
        "h.#.ln_1": "blocks.#.attention_norm",
        "h.#.attn.c_attn": "blocks.#.attention.query blocks.#.attention.key blocks.#.attention.value",
        "h.#.attn.c_proj": "blocks.#.attention.out",
        "h.#.ln_2": "blocks.#.mlp_norm",
        "h.#.mlp.c_fc": "blocks.#.mlp.up",
        "h.#.mlp.c_proj": "blocks.#.mlp.out",
        "ln_f": "norm",
    },
)

"""Llama (Touvron et al., 2023): rotary positions, RMSNorm, SwiGLU and grouped keys."""

from pfm_core.models.families.family import Family

LLAMA = Family(
    name="llama",
    classes=("LlamaForCausalLM", "LlamaForSequenceClassification"),
    traits={},
    config={
        "vocab_size": "vocab_size",
        "num_hidden_layers": "layers",
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "num_key_value_heads": "kv_heads",
        "head_dim": "head_width",
        "intermediate_size": "mlp_width",
        "max_position_embeddings": "context",
        "rope_theta": "rope_theta",
        "rms_norm_eps": "norm_eps",
        "tie_word_embeddings": "tied",
    },
    fixed={"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
    trunk="model",
    modules={
        "embed_tokens": "embedding",
        "layers.#.input_layernorm": "blocks.#.attention_norm",
        "layers.#.self_attn.q_proj": "blocks.#.attention.query",
        "layers.#.self_attn.k_proj": "blocks.#.attention.key",
        "layers.#.self_attn.v_proj": "blocks.#.attention.value",
        "layers.#.self_attn.o_proj": "blocks.#.attention.out",
        "layers.#.post_attention_layernorm": "blocks.#.mlp_norm",
        "layers.#.mlp.gate_proj": "blocks.#.mlp.gate",
        "layers.#.mlp.up_proj": "blocks.#.mlp.up",
        "layers.#.mlp.down_proj": "blocks.#.mlp.out",
        "norm": "norm",
    },
)

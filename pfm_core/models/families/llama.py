"""Llama (Touvron et al., 2023): rotary positions, RMSNorm, SwiGLU and grouped keys. Also its near relatives."""

from dataclasses import replace

from pfm_core.models.families.family import Family, classes
from pfm_core.models.families.gpt import DECODER_HEADS

LLAMA = Family(
    name="llama",
    traits={},
    classes=classes("Llama", next="ForCausalLM"),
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
    trunks={"spans": "transformer"},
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
    heads={**DECODER_HEADS, "tags": {"score": "head"}},
    aliases={r"^transformer\.": ""},
)

# Yang et al., 2025
QWEN3 = replace(
    LLAMA,
    name="qwen3",
    traits={"qk_norm": True},
    classes=classes("Qwen3", next="ForCausalLM"),
    fixed={"hidden_act": "silu", "attention_bias": False, "use_sliding_window": False},
    defaults={"head_dim": 128},
    modules={
        **LLAMA.modules,
        "layers.#.self_attn.q_norm": "blocks.#.attention.query_norm",
        "layers.#.self_attn.k_norm": "blocks.#.attention.key_norm",
    },
)

QWEN2 = replace(
    LLAMA,
    name="qwen2",
    traits={"qkv_bias": True},
    new=False,  # `AutoTokenizer` would read any tokenizer in its folder as Qwen's own
    classes=classes("Qwen2", next="ForCausalLM"),
    fixed={"hidden_act": "silu", "use_sliding_window": False},
)

MISTRAL = replace(
    LLAMA,
    name="mistral",
    traits={"window": 4095},
    classes=classes("Mistral", next="ForCausalLM"),
    fixed={"hidden_act": "silu"},
    trunks={},
    defaults={"sliding_window": 4096},  # which counts the query's own token
    read=lambda config: {"window": config["sliding_window"] and config["sliding_window"] - 1},
    write=lambda own: {"sliding_window": own.window and own.window + 1},
)

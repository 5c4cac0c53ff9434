"""Qwen3 (Yang et al., 2025): Llama with normalised queries and keys."""

from dataclasses import replace

from pfm_core.models.families.llama import LLAMA

QWEN3 = replace(
    LLAMA,
    name="qwen3",
    classes=("Qwen3ForCausalLM", "Qwen3ForSequenceClassification"),
    traits={"qk_norm": True},
    fixed={"hidden_act": "silu", "attention_bias": False, "use_sliding_window": False},
    defaults={"head_dim": 128},
    modules={
        **LLAMA.modules,
        "layers.#.self_attn.q_norm": "blocks.#.attention.query_norm",
        "layers.#.self_attn.k_norm": "blocks.#.attention.key_norm",
    },
)

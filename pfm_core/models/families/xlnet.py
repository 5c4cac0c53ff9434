"""Transformer-XL (Dai et al., 2019), and XLNet (Yang et al., 2019), which has its block."""

from pfm_core.models.architecture import Architecture
from pfm_core.models.families.family import Family, Form, classes
from pfm_core.models.families.gpt import CLASSIC

_BLOCK = {**CLASSIC, "positions": "none", "post_norm": True, "qkv_bias": False}

TRANSFORMER_XL = Family(
    name="transformer-xl",
    traits={
        **_BLOCK,
        "network": "segment-memory",
        "window": lambda shape: max(1, shape["context"] // 4),
        "activation": "relu",
    },
)

_LAYER = {
    **{f"rel_attn.{ours[0]}": f"attention.{ours}.weight" for ours in ("query", "key", "value", "out")},
    "rel_attn.r": "attention.position.weight",
    "rel_attn.r_w_bias": "attention.content_bias",
    "rel_attn.r_r_bias": "attention.position_bias",
    "rel_attn.r_s_bias": "attention.segment_bias",
    "rel_attn.seg_embed": "attention.segments",
    "rel_attn.layer_norm": "attention_norm",
    "ff.layer_1": "mlp.up",
    "ff.layer_2": "mlp.out",
    "ff.layer_norm": "mlp_norm",
}


def _forms(own: Architecture) -> dict[str, Form]:
    heads = (own.heads, own.head_width)
    return {
        "*.rel_attn.[qkvr]": Form(transposed=True, shape=(own.width, *heads)),
        "*.rel_attn.o": Form(shape=(own.width, *heads)),
        "*.r_?_bias": Form(shape=heads),
        "*.seg_embed": Form(shape=(2, *heads)),
        "*.mask_emb": Form(shape=(1, 1, own.width)),
    }


XLNET = Family(
    name="xlnet",
    traits={
        **_BLOCK,
        "network": "two-stream",
        "causal": False,
        "segments": 2,
        "norm_eps": 1e-12,
        "activation": "gelu",
        "output": "permuted",
        "head_bias": True,
        "pooler": "tanh",
    },
    objectives=("permutation",),
    tokenizer={"kind": "unigram"},
    specials="xlnet",
    classes=classes("XLNet", permuted="LMHeadModel", spans="ForQuestionAnsweringSimple"),
    config={
        "vocab_size": "vocab_size",
        "n_layer": "layers",
        "d_model": "width",
        "n_head": "heads",
        "d_head": "head_width",
        "d_inner": "mlp_width",
        "pfm_context": "context",
        "layer_norm_eps": "norm_eps",
        "ff_activation": "activation",
    },
    fixed={"attn_type": "bi", "bi_data": False, "clamp_len": -1, "summary_type": "last", "tie_word_embeddings": True},
    defaults={"pfm_context": 512},
    written={"dropout": 0.0, "use_mems_eval": False},
    trunk="transformer",
    modules={
        "word_embedding": "embedding",
        "mask_emb": "query_embedding.weight",
        **{f"layer.#.{theirs}": f"blocks.#.{ours}" for theirs, ours in _LAYER.items()},
    },
    heads={
        "permuted": {"lm_loss": "head"},
        "labels": {"sequence_summary.summary": "pooler.linear", "logits_proj": "head"},
    },
    forms=_forms,
)

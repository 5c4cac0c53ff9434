"""The families from before the Transformer, which read whole words."""

from dataclasses import replace

from pfm_core.models.families.family import Family

_PLAIN = {"positions": "none", "gated": False, "pooling": "mean"}

ELMO = Family(
    name="elmo",
    traits={**_PLAIN, "network": "lstm", "layers": 2, "causal": False, "output": "neighbours", "head_bias": True},
    objectives=("two-way",),
    tokenizer={"kind": "word"},
    specials="elmo",
)

NNLM = Family(
    name="nnlm",
    traits={**_PLAIN, "network": "feed-forward", "layers": 1, "order": 5, "head_bias": True},
    tokenizer={"kind": "word", "lowercase": True},
    specials="words",
)

WORD2VEC = Family(
    name="word2vec",
    traits={**_PLAIN, "network": "vectors", "layers": 1, "width": 128, "causal": False, "output": "states"},
    objectives=("skip-gram", "cbow"),
    tokenizer={"kind": "word", "lowercase": True, "min_count": 5},
    specials="words",
)

GLOVE = replace(WORD2VEC, name="glove", objectives=("co-occurrence",))

NGRAM = replace(NNLM, name="ngram", traits={**_PLAIN, "network": "ngram", "order": 5}, objectives=("kneser-ney",))

"""Everything that tells one model from another, apart from its weights."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

Activation = Literal["silu", "gelu", "gelu_new", "relu", "tanh"]

# What a model's head can give, and what such a model is called.
OUTPUTS = {
    "next": "a causal language model",
    "masked": "a masked language model",
    "permuted": "a permutation language model",
    "sequence": "an encoder-decoder",
    "neighbours": "a two-way language model",
    "replaced": "a detector of replaced tokens",
    "labels": "a classifier",
    "tags": "a tagger",
    "spans": "a model that marks answers",
    "states": "a model that gives only vectors",
}


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab_size: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    context: int
    network: str = "transformer"  # in `blueprint.NETWORKS`

    positions: Literal["rotary", "learned", "buckets", "none"] = "rotary"
    position_offset: int = 0  # unused rows before the first learned position
    rope_theta: float = 10_000.0
    segments: int = 0
    embedding_width: int | None = None  # if the embedding is projected to the width
    embedding_norm: bool = False

    causal: bool = True
    window: int | None = None  # how far away a token may be, and still be attended to
    global_every: int | None = None  # which layers have no window
    local_rope_theta: float | None = None  # of the others
    order: int | None = None  # the n of a model that reads n-grams
    shared: bool = False  # whether all layers are one block
    encoder_layers: int = 0  # beside `layers`, in an encoder-decoder

    post_norm: bool = False
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    activation: Activation = "silu"
    gated: bool = True
    qk_norm: bool = False
    bias: bool = False
    qkv_bias: bool | None = None  # if not as `bias`

    output: str = "next"  # in `OUTPUTS`
    tied: bool = False
    transform: bool = False  # a dense layer before the head
    head_bias: bool = False
    sentence_head: bool = False  # a pooler, and in a language model a head on it that judges a pair of texts
    labels: tuple[str, ...] = ()  # the outputs of a task's head
    pooling: Literal["cls", "last", "mean"] = "last"  # of a text's states, for a classifier
    pooler: Activation | None = None  # of a dense layer after that

    task: str = ""  # that pfm finetuned it for
    multi_label: bool = False
    both_orders: bool = False  # whether it reads a pair of texts twice, and takes the mean
    abstains: bool = False  # whether it has learnt that a question may have no answer

    def choices(self) -> dict[str, Any]:
        """The fields that are not at their default, so that a field added later changes no cache key."""
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}

    def for_output(self, output: str, labels: tuple[str, ...] = (), **more: Any) -> "Architecture":
        """With another head, and nothing of the task that this one had."""
        plain: dict[str, Any] = {"task": ""}
        plain |= dict.fromkeys(("sentence_head", "multi_label", "both_orders", "abstains"), False)
        return replace(self, output=output, labels=labels, **plain | more)

    def is_local(self, layer: int) -> bool:
        return self.window is not None and not (self.global_every and layer % self.global_every == 0)

    @property
    def description(self) -> str:
        return OUTPUTS[self.output]

    @property
    def outputs(self) -> int:
        return self.vocab_size if self.gives_tokens else len(self.labels) or int(self.output == "replaced")

    @property
    def gives_tokens(self) -> bool:
        return not self.labels and self.output not in ("replaced", "states")

    @property
    def pools(self) -> bool:
        """Whether the head judges whole texts."""
        return self.output == "labels"

    @property
    def is_decoder(self) -> bool:
        return self.causal and self.attends and not self.encoder_layers

    @property
    def is_plain_decoder(self) -> bool:
        """Whether it can read a line of documents that branch, and so hold conversations."""
        return self.is_decoder and self.network == "transformer"

    @property
    def is_neural(self) -> bool:
        """Whether the trainer pretrains it. The others have a way of their own in `pfm_core.counting`."""
        return self.network not in ("vectors", "ngram")

    @property
    def reads_words(self) -> bool:
        """Whether only a tokenizer of whole words suits it."""
        return not self.is_neural or self.network == "lstm"

    @property
    def attends(self) -> bool:
        return self.is_neural and self.network not in ("lstm", "feed-forward")

    @property
    def window_of_text(self) -> int:
        """The tokens to score a long text in. Transformer-XL's cost grows only with the length."""
        return self.context * (16 if self.network == "segment-memory" else 1)

    @property
    def token_width(self) -> int:
        return self.embedding_width or self.width

    @property
    def _block_parameters(self) -> int:
        """In all layers, as often as they are applied."""
        attention = 2 * self.head_width * (self.heads + self.kv_heads)
        layer = attention + (2 + self.gated) * self.mlp_width
        per_width = {
            "vectors": 0,
            "lstm": 2 * self.layers * 9 * self.mlp_width,
            "feed-forward": ((self.order or 0) + self.layers - 2) * self.width,
            "encoder-decoder": self.layers * (layer + attention) + self.encoder_layers * layer,
        }
        return self.width * per_width.get(self.network, self.layers * layer)

    @property
    def matrix_parameters(self) -> int:
        """About the weights that each token is multiplied by: all but norms, biases and input embeddings."""
        return self._block_parameters + self.token_width * self.outputs

    @property
    def parameters(self) -> int:
        """About all weights."""
        tokens = 0 if self.tied and self.gives_tokens else self.vocab_size
        inputs = self.token_width * (tokens + self.context * (self.positions == "learned"))
        return self.matrix_parameters + inputs - self.shared * self._block_parameters // self.layers * (self.layers - 1)

    @property
    def embedding_scale(self) -> float:
        """How large a new model's embeddings are. If they serve as the head too, they must give small logits."""
        return 0.56 / math.sqrt(self.token_width) if self.tied else 0.3

    @property
    def training_flops_per_token(self) -> int:
        """Forward and backward, as in appendix B of the PaLM paper, if every token is predicted."""
        attending = (self.layers + 2 * self.encoder_layers) * self.attends
        return 6 * self.matrix_parameters + 12 * attending * self.heads * self.head_width * self.context


def rows_of_logits(outputs: int, on_gpu: bool) -> int:
    """How many positions' logits the loss holds at a time."""
    return max(512, (1 << 28 if on_gpu else 1 << 21) // outputs)

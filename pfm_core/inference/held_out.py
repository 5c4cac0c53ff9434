"""Score a pretrained model on the text that its corpus holds out."""

from pfm_core.inference.masks import pseudo_surprise
from pfm_core.inference.placement import on_device
from pfm_core.inference.scoring import Progress, quietly, spelling, surprise
from pfm_core.pieces import read_table

_STRIDE = 7  # a masked model has every so many tokens hidden at once, which is near its usual share


def held_out_nats(model: str, table: str, progress: Progress = quietly) -> tuple[list[float], list[int]]:
    """The negative log-likelihood and the bytes of each text in a Parquet file."""
    texts = read_table(table, ["text"])["text"].to_pylist()
    loaded = on_device(model)
    is_causal = loaded.architecture.output == "next"
    nats = surprise(loaded, texts, progress) if is_causal else pseudo_surprise(loaded, texts, progress, _STRIDE)
    return (nats[0] + spelling(loaded, texts)).tolist(), [len(text.encode()) for text in texts]

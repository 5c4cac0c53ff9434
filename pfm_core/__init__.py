"""The library under pfm: corpora, shards, models, training, tasks and inference."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pfm_core.models.model import Model


def load(model: str | os.PathLike[str]) -> "Model":
    """The model in a Hugging Face folder, at a URL or on the hub, with its `tokenizer`."""
    from pfm_core.models.folder import load_model  # torch takes a second to import

    return load_model(os.fspath(model))

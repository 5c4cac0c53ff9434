"""The signals of FineWeb's own rules (Penedo et al., 2024)."""

import numpy as np
import pyarrow as pa

from pfm_core.corpus import characters
from pfm_core.corpus.filters.tokens import count_tokens
from pfm_core.corpus.lines import Lines, matching, repeated
from pfm_tokenizers.utf8 import Array, buffers

_SHORT_LINE = 30  # characters


def measure(documents: pa.Table) -> dict[str, Array]:
    texts = documents["text"].combine_chunks()
    lines = Lines.of(texts)
    filled = lines.words > 0
    again = repeated(lines.hash, lines.document) & filled
    tokens = count_tokens(*buffers(texts), characters.tables()[0])
    return {
        "punctuated_lines": lines.share(matching(lines.texts, "[.!?。．！？؟۔।॥։።‼⁇⁈⁉]$"), filled),
        "short_lines": lines.share(lines.length <= _SHORT_LINE, filled),
        "repeated_text": lines.total(again * lines.length) / np.maximum(lines.total(lines.length), 1),
        "line_breaks": (np.bincount(lines.document) - 1) / np.maximum(tokens, 1),
    }

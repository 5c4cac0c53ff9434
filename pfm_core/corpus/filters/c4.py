"""C4's cleaning of lines (Raffel et al., 2020), and the signals of its rules."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pfm_core.corpus.lines import Lines, matching
from pfm_core.corpus.settings import C4
from pfm_tokenizers.utf8 import Array

_CITATION = r"\[(\d*|edit|citation needed)\]"
_POLICY = "terms of use|(privacy|cookie) policy|use(s| of)? cookies"
_NOTABLE = rf"(?i)lorem ipsum|javascript|\{{|{_POLICY}"
_SENTENCE_END = r"""[.?!"'”’。！？؟।\p{Thai}\p{Lao}]$"""  # Thai and Lao end a sentence with no mark


def clean(texts: pa.Array, settings: C4) -> tuple[pa.Array, dict[str, Array]]:
    lines = Lines.of(texts)
    cleaned = pc.replace_substring_regex(pc.utf8_trim_whitespace(lines.texts), _CITATION, "")

    kept = (lines.words >= settings.min_line_words) & (lines.longest_word <= settings.max_word_length)
    if settings.terminal_punctuation:
        kept &= matching(cleaned, _SENTENCE_END) & ~matching(cleaned, r"\.\.\.$")
    notable = np.flatnonzero(kept & matching(cleaned, _NOTABLE))  # one pass finds the few lines that matter
    lorem, script, curly, policy = found = np.zeros((4, len(kept)), bool)
    for marks, pattern in zip(found, ("lorem ipsum", "javascript", r"\{", _POLICY), strict=True):
        marks[notable] = matching(cleaned.take(notable), f"(?i){pattern}")
    kept &= ~script & ~policy
    signals = {
        "lorem_ipsum": lines.total(lorem),
        "curly_brackets": lines.total(curly & ~script),
        "sentences": lines.total(lines.sentences * kept),
    }
    return pc.utf8_trim_whitespace(lines.join(kept, cleaned)), signals

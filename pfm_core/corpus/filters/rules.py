"""The rules, with their published thresholds."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Rule:
    """Drops a document, for `reason`, if its `signal` is under or over the threshold."""

    reason: str
    signal: str
    drops: Literal["under", "over"]
    threshold: float
    # Rules about words and sentences mean nothing in a script without spaces, nor stop words outside English.
    scope: Literal["any", "spaced", "english"] = "any"


def _spaced(reason: str, signal: str, drops: Literal["under", "over"], threshold: float) -> Rule:
    return Rule(reason, signal, drops, threshold, "spaced")


# In the order in which they apply. A document's verdict is the first rule that it breaks.
RULE_SETS = {
    "urls": [Rule("blocked_url", "blocked", "over", 0)],
    "junk": [
        Rule("empty", "visible", "under", 1),
        Rule("garbled", "garbled", "over", 0.1),
        Rule("no_words", "letters", "under", 0.1),
        Rule("repetitive", "variety", "under", 0.05),
    ],
    "language": [Rule("language", "wanted_language", "under", 0.65)],
    # Rae et al., 2021, table A1
    "gopher_repetition": [
        Rule("gopher_repeated_paragraphs", "repeated_paragraphs", "over", 0.3),
        Rule("gopher_repeated_paragraph_characters", "repeated_paragraph_characters", "over", 0.2),
        Rule("gopher_repeated_lines", "repeated_lines", "over", 0.3),
        Rule("gopher_repeated_line_characters", "repeated_line_characters", "over", 0.2),
        *(_spaced(f"gopher_top_{n}gram", f"top_{n}gram", "over", (24 - 2 * n) / 100) for n in range(2, 5)),
        *(_spaced(f"gopher_repeated_{n}grams", f"repeated_{n}grams", "over", (20 - n) / 100) for n in range(5, 11)),
    ],
    # Rae et al., 2021, appendix A.1.1
    "gopher_quality": [
        _spaced("gopher_few_words", "words", "under", 50),
        _spaced("gopher_many_words", "words", "over", 100_000),
        _spaced("gopher_short_words", "word_length", "under", 3),
        _spaced("gopher_long_words", "word_length", "over", 10),
        _spaced("gopher_hashes", "hashes", "over", 0.1),
        _spaced("gopher_ellipses", "ellipses", "over", 0.1),
        Rule("gopher_bullet_lines", "bullet_lines", "over", 0.9),
        Rule("gopher_ellipsis_lines", "ellipsis_lines", "over", 0.3),
        _spaced("gopher_alphabetic_words", "alphabetic_words", "under", 0.8),
        Rule("gopher_stop_words", "stop_words", "under", 2, "english"),
    ],
    # Raffel et al., 2020, section 2.2; it also removes lines, and the next set reads what is left
    "c4": [
        Rule("c4_lorem_ipsum", "lorem_ipsum", "over", 0),
        Rule("c4_curly_brackets", "curly_brackets", "over", 0),
        _spaced("c4_few_sentences", "sentences", "under", 5),
    ],
    # Penedo et al., 2024, with the thresholds of their released code
    "fineweb": [
        _spaced("fineweb_punctuated_lines", "punctuated_lines", "under", 0.12),
        _spaced("fineweb_short_lines", "short_lines", "over", 0.67),
        Rule("fineweb_repeated_lines", "repeated_text", "over", 0.01),
        _spaced("fineweb_list", "line_breaks", "over", 0.3),
    ],
    "quality": [Rule("quality", "quality", "under", 0.5)],
    "perplexity": [Rule("perplexity", "perplexity", "over", 2000)],
    "function": [Rule("function", "function", "under", 1)],
}
RULES = {rule.reason: rule for rules in RULE_SETS.values() for rule in rules}

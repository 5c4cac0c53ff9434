"""Find the answer in what a model has written, in a form in which it can be compared."""

import re
from decimal import Decimal

_MARKED = re.compile(r"(?:####|\banswer is:?)\s*([^\n]+)", re.IGNORECASE)
_NUMBER = r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])-?\.\d+"


def _as_number(text: str) -> str | None:
    found = re.fullmatch(rf"\$?({_NUMBER})\.?", text.strip())
    return found and f"{Decimal(found[1].replace(',', '')).normalize():f}"


def _canonical(answer: str) -> str:
    """Marks within it stay, so that 3/4 is not 34."""
    plain = " ".join(answer.casefold().split()).strip(" .,;:!?*\"'()")
    return _as_number(answer) or _as_number(plain) or re.sub(r"^(an?|the) ", "", plain)


def extracted(text: str, pattern: str | None, accepted: list[str]) -> str:
    """What the user's `pattern` finds. Else what follows a marker, or the last number, or the first line."""
    if pattern:
        matches = [match[match.lastindex or 0] for match in re.finditer(pattern, text)]
        return _canonical(matches[-1]) if matches else ""
    marked = _MARKED.search(text)
    if all(map(_as_number, accepted)):
        numbers = (marked and re.findall(_NUMBER, marked[1])[:1]) or re.findall(_NUMBER, text)
        return _canonical(numbers[-1]) if numbers else ""
    return _canonical(marked[1] if marked else text.strip().partition("\n")[0])


def finals(references: list[str], pattern: str | None) -> list[str]:
    """A reference may be a worked solution, as in GSM8K."""
    return [
        (pattern and extracted(text, pattern, [])) or _canonical([text, *_MARKED.findall(text)][-1])
        for text in references
    ]

"""CoNLL files: a word on each line, and an empty line after each sentence."""

from collections import Counter
from collections.abc import Iterator, Sequence

from pfm_core.errors import Mistake

_UNIVERSAL = ("number", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_HEADERS = ({"token", "tokens", "word", "words"}, {"tag", "tags", "label", "labels", "ner", "pos"})


def sentences(url: str, lines: Sequence[str], universal: bool) -> Iterator[tuple[int, dict[str, list[str]]]]:
    """Each with its first line: a list for each column, and the usual ones again as `tokens` and `tags`."""
    separator = "\t" if any("\t" in line.strip() for line in lines) else None
    rows = [[cell.strip() for cell in line.rstrip().split(separator)] if line.strip() else [] for line in lines]
    if rows[0] and rows[0][0].lower() in _HEADERS[0] and rows[0][-1].lower() in _HEADERS[1]:
        rows[0] = []
    [(width, _)] = Counter(len(cells) for cells in rows if cells and cells[0][:1] != "#").most_common(1) or [(0, 0)]
    names = _UNIVERSAL if universal else tuple(f"#{index}" for index in range(width))

    sentence, first = list[list[str]](), 0
    for number, cells in enumerate([*rows, []], 1):
        if not cells and sentence:
            found = [list(column) for column in zip(*sentence, strict=True)]
            usual = {"tokens": found[universal]} | ({"tags": found[3 if universal else -1]} if width > 1 else {})
            yield first, dict(zip(names, found, strict=True)) | usual
            sentence = []
        if not cells or cells[0].startswith("-DOCSTART-"):
            continue
        if not sentence and cells[0][:1] == "#" and (len(cells) != width or "=" in cells[2:3]):
            continue  # a comment, where the word `#` would have all the columns
        if len(cells) != len(names):
            raise Mistake(f"{url}:{number}: {len(cells)} columns, where other lines have {len(names)}.")
        if not universal or cells[0].isdecimal():  # CoNLL-U also lists contractions and elided words
            first = first if sentence else number
            sentence.append(cells)

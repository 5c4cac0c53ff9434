"""The demo's data, made from the documentation of the installed Python packages."""

import inspect
import json
import random
import re
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from pfm_core import storage

PACKAGES = ("networkx", "prefect", "ray", "scipy", "sqlalchemy", "torch")  # pfm needs each of them anyway
_DOCSTRING = re.compile(r':\n +[rR]?"""(.*?)"""', re.DOTALL)  # many times faster than parsing the code
_PARAGRAPHS = {"train": 1000, "dev": 150}  # of each package
_SENTENCE = re.compile(r"[^<]{30,120}?\.(?= [A-Z]|$)")
_QUESTIONS = ("Tell me about {}.", "What does {} do?", "Say something about {}.", "What should I know about {}?")


def write_demo_data(folder: Path) -> None:
    """A corpus of docstrings and READMEs, paragraphs labelled with their package, and conversations about those."""
    readmes = {each.name: each.metadata.json.get("description") for each in metadata.distributions()}
    _write(folder / "readmes.jsonl", ({"id": name, "text": text} for name, text in sorted(readmes.items()) if text))

    labelled: dict[str, list[dict[str, str]]] = {"train": [], "dev": []}
    for package in PACKAGES:
        # The dev set comes from modules that are in neither the corpus nor the training set.
        splits: dict[str, dict[str, str]] = {"train": {}, "dev": {}}
        for module, number, text in _docstrings(package):
            splits["train" if int(storage.digest(module), 16) % 10 else "dev"][f"{module}#{number}"] = text
        corpus = ({"id": name, "text": text} for name, text in splits["train"].items())
        _write(folder / "docstrings" / f"{package}.jsonl", corpus)
        seen: set[str] = set()
        for split, docstrings in splits.items():
            paragraphs = set(_prose(docstrings.values())) - seen
            seen |= paragraphs
            chosen = sorted(paragraphs, key=storage.digest)[: _PARAGRAPHS[split]]
            labelled[split] += [{"text": text, "package": package} for text in chosen]
    for split, examples in labelled.items():
        _write(folder / f"{split}.jsonl", examples)
        _write_conversations(folder, "-dev" * (split == "dev"), examples)


def _write_conversations(folder: Path, suffix: str, paragraphs: list[dict[str, str]]) -> None:
    """Asked about a package, the assistant says a sentence of its documentation. One of another package's is worse."""
    firsts = ((each["package"], _SENTENCE.match(" ".join(each["text"].split()))) for each in paragraphs)
    sentences, chance = [(package, found[0]) for package, found in firsts if found], random.Random(0)
    chance.shuffle(sentences)
    asked = [chance.choice(_QUESTIONS).format(package) for package, _ in sentences]
    instructions = ({"instruction": each, "output": text} for each, (_, text) in zip(asked, sentences, strict=True))
    _write(folder / f"instructions{suffix}.jsonl", instructions)
    rows = zip(asked, sentences, sentences[1:], strict=False)
    pairs = (
        {"prompt": each, "chosen": ours[1], "rejected": other[1]} for each, ours, other in rows if ours[0] != other[0]
    )
    _write(folder / f"preferences{suffix}.jsonl", pairs)


def _docstrings(package: str) -> Iterator[tuple[str, int, str]]:
    for file in sorted(metadata.files(package) or ()):
        if file.suffix == ".py" and not {"tests", "thirdparty_files", "_vendor"} & set(file.parts):
            for number, text in enumerate(_DOCSTRING.findall(file.read_text("utf-8"))):
                if len(text) >= 200:
                    yield str(file), number, inspect.cleandoc(text)


def _prose(docstrings: Iterable[str]) -> Iterator[str]:
    for docstring in docstrings:
        for paragraph in docstring.split("\n\n"):
            if 100 <= len(paragraph) <= 400 and paragraph[0].isupper() and "\n " not in paragraph:
                yield paragraph


def _write(path: Path, records: Iterable[object]) -> None:
    storage.write(str(path), "".join(json.dumps(record) + "\n" for record in records).encode())

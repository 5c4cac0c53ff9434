import gzip
import io
import random
import tarfile
import zipfile

import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFile

from pfm_core import storage
from pfm_core.corpus.readers import Options, Span, read_span
from pfm_core.errors import Outage
from pfm_core.files import one_file
from pfm_core.pieces import parquet

TEXTS = [random.Random(seed).randbytes(20_000).hex() for seed in range(150)]
LINES = "".join(f'{{"text": "{text}"}}\n' for text in TEXTS).encode()


def archive(kind):
    if kind == "zip":
        with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
            file.writestr("a.jsonl", LINES)
    else:
        with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as file:
            (member := tarfile.TarInfo("a.jsonl")).size = len(LINES)
            file.addfile(member, io.BytesIO(LINES))
    return content.getvalue()


def crawl():
    head = "WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Record-ID: <a>\r\nContent-Length: 40000\r\n\r\n"
    return "".join(f"{head}{text}\r\n\r\n" for text in TEXTS).encode()


FILES = {
    "a.jsonl.gz": lambda: gzip.compress(LINES, 1),
    "a.json": lambda: b"[" + b",".join(LINES.splitlines()) + b"]",
    "a.csv": lambda: "\n".join(["text", *TEXTS]).encode(),
    "a.parquet": lambda: parquet(pa.table({"text": TEXTS}), row_group_size=10),
    "a.wet": crawl,
    "a.zip": lambda: archive("zip"),
    "a.tar": lambda: archive("tar"),
}


@pytest.mark.parametrize("name", FILES)
def test_an_outage_in_the_middle_of_a_file_is_not_taken_for_damage(name, monkeypatch):
    """Or the documents after it would be cached as unreadable."""
    storage.write(url := f"memory://outage/{name}", FILES[name]())
    span, options, calls = Span(one_file(url)), Options(("text",)), []
    assert len(list(read_span(span, options))) == len(TEXTS)

    def failing(self, buffer):
        calls.append(1)
        if len(calls) > 2:
            raise ConnectionResetError
        return io.BytesIO.readinto(self, buffer)

    monkeypatch.setattr(MemoryFile, "readinto", failing, raising=False)
    with pytest.raises(Outage, match="out of reach"):
        list(read_span(span, options))

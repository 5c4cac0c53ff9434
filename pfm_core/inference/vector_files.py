"""Write vectors with their words or texts."""

import os
from collections.abc import Callable, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic_core import to_json

from pfm_core import storage
from pfm_core.errors import Mistake
from pfm_core.shards.packing import Array

Writer = Callable[[IO[bytes], Sequence[str], Array], None]
_ROWS = 4096  # turned into text at a time


def _column(vectors: Array) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])


def _numbers(vectors: Array, separator: str) -> list[str]:
    return list(pc.binary_join(_column(vectors).cast(pa.list_(pa.string())), separator).to_pylist())


def _lines(file: IO[bytes], texts: Sequence[str], vectors: Array, separator: str, line: Callable[..., str]) -> None:
    for start in range(0, len(texts), _ROWS):
        rows = texts[start : start + _ROWS], _numbers(vectors[start : start + _ROWS], separator)
        file.write("".join(map(line, *rows)).encode())


def _json_lines(file: IO[bytes], texts: Sequence[str], vectors: Array) -> None:
    _lines(file, texts, vectors, ",", lambda text, row: f'{{"text":{to_json(text).decode()},"vector":[{row}]}}\n')


def _word2vec_text(file: IO[bytes], words: Sequence[str], vectors: Array) -> None:
    file.write(b"%d %d\n" % vectors.shape)
    _lines(file, words, vectors, " ", "{} {}\n".format)


def _word2vec_binary(file: IO[bytes], words: Sequence[str], vectors: Array) -> None:
    file.write(b"%d %d\n" % vectors.shape)
    file.writelines(b"%s %s\n" % (word.encode(), row.tobytes()) for word, row in zip(words, vectors, strict=True))


_FOR_TEXTS: dict[str, Writer] = {
    ".parquet": lambda file, texts, vectors: pq.write_table(
        pa.table({"text": texts, "vector": _column(vectors)}), file
    ),
    ".jsonl": _json_lines,
    ".npy": lambda file, texts, vectors: np.save(file, vectors),
}
_FOR_WORDS: dict[str, Writer] = {".txt": _word2vec_text, ".vec": _word2vec_text, ".bin": _word2vec_binary}
_FOR_WORDS |= {extension: _FOR_TEXTS[extension] for extension in (".parquet", ".jsonl")}


def vector_writer(destination: str, of_words: bool) -> Callable[[Sequence[str], Array], None]:
    """Refuses a `destination` of an unknown kind before there is anything to write."""
    writers = _FOR_WORDS if of_words else _FOR_TEXTS
    if not (writer := writers.get(os.path.splitext(destination)[1].lower())):
        what = "words" if of_words else "texts"
        raise Mistake(f"Cannot write the vectors of {what} to {destination}: end it with {', '.join(writers)}.")

    def write(texts: Sequence[str], vectors: Array) -> None:
        with storage.writing(destination) as file:
            writer(file, texts, vectors)

    return write

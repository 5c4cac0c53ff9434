"""fp32 safetensors files, written and read one tensor at a time.

The `safetensors` library wants all tensors in memory to write, and a local path to read.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import torch
import xxhash
from torch import Tensor

from pfm_core import storage

_MAX_HEADER = 100_000_000  # the format's own limit


def write_tensors(
    url: str, shapes: Mapping[str, Sequence[int]], tensors: Iterable[Tensor], metadata: Mapping[str, str]
) -> str:
    """Write `tensors`, which come in the order of `shapes`. Returns the file's digest."""
    entries: dict[str, Any] = {"__metadata__": metadata}
    offset = 0
    for name, shape in shapes.items():
        bounds = [offset, offset := offset + 4 * math.prod(shape)]
        entries[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": bounds}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header

    digest = xxhash.xxh3_128(header)
    with storage.writing(url) as file:
        file.write(header)
        for tensor in tensors:
            file.write(content := _bytes_of(tensor))
            digest.update(content)
    return digest.hexdigest()


def tensor_digest(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(_bytes_of(tensor))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().to("cpu", torch.float32).contiguous().view(-1).numpy().data.cast("B")


class TensorFile:
    """Raises ValueError where the file is not what its header says."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, length = file, int.from_bytes(file.read(8), "little")
        if length > _MAX_HEADER:
            raise ValueError("it has no header")
        self._entries, self._start = json.loads(file.read(length)), 8 + length
        self.metadata: dict[str, str] = self._entries["__metadata__"]

    def read(self, name: str) -> Tensor:
        start, stop = self._entries[name]["data_offsets"]
        self._file.seek(self._start + start)
        content = bytearray(self._file.read(stop - start))
        if len(content) != stop - start:
            raise ValueError("it is cut short")
        return torch.frombuffer(content, dtype=torch.float32)

"""Decompress, within a limit."""

import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib
from typing import IO, Any

from fsspec.compression import compr

from pfm_core.errors import Mistake
from pfm_core.files import File

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RATIO = 500  # text gives about 3, and very regular logs about 50
FREE_BYTES = 512 << 20  # to which any file may expand


class Damaged(Exception):
    """The file is at fault, and not the way to it, so reading it again would not help."""


DAMAGE = (
    Damaged,
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zstd.ZstdError,
    tarfile.TarError,
    zipfile.BadZipFile,
)


def refuse_bomb(file: File, packed: int, unpacked: int) -> None:
    if unpacked > max(FREE_BYTES, MAX_RATIO * packed):
        raise Mistake(f"{file.url} expands over {MAX_RATIO} times, the limit. If that is right, decompress it first.")


class _Decompressed(io.RawIOBase):
    def __init__(self, packed: IO[bytes], file: File) -> None:
        self.packed, self.file, self.count = packed, file, 0
        self.stream = compr[file.compression](packed, mode="rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self.stream.readinto1(buffer)
        except OSError as error:
            raise Damaged(error) if str(error) == "Invalid data stream" else error from None  # bz2's
        self.count += count
        if self.count > FREE_BYTES:
            refuse_bomb(self.file, self.packed.tell(), self.count)
        return count


def decompressed(content: IO[bytes], file: File) -> IO[bytes]:
    return io.BufferedReader(_Decompressed(content, file), 1 << 18) if file.compression else content

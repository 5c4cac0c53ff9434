"""Tar and zip files, whose members are read as files of their own."""

import tarfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import IO

from pfm_core import storage
from pfm_core.corpus.readers.reader import Options, Records, Span, Unreadable
from pfm_core.corpus.readers.streams import refuse_bomb
from pfm_core.files import File

Read = Callable[[IO[bytes], Span, Options], Records]


def _is_hidden(name: str) -> bool:
    return any(part.startswith((".", "__MACOSX")) and part not in (".", "..") for part in name.split("/"))


def _member(read: Read, content: IO[bytes], name: str, span: Span, options: Options) -> Records:
    name = name.removeprefix("./")
    file = replace(span.file, url=f"{span.file.url}:{name}", name=name)
    for position, record in read(content, Span(file), options):
        yield f"{name}:{position}" if position else name, record


def tar_reader(read_member: Read) -> Read:
    def read(content: IO[bytes], span: Span, options: Options) -> Records:
        with tarfile.open(fileobj=content, mode="r|") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # or it would remember every one
                if member.isfile() and not _is_hidden(member.name) and (file := archive.extractfile(member)):
                    refuse_bomb(span.file, span.file.size, member.size)
                    yield from _member(read_member, file, member.name, span, options)

    return read


def zip_reader(read_member: Read) -> Read:
    def read(content: IO[bytes], span: Span, options: Options) -> Records:
        with zipfile.ZipFile(content) as archive:
            refuse_bomb(span.file, span.file.size, sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist()[span.start : span.stop]:
                if member.is_dir() or _is_hidden(member.filename):
                    continue
                try:
                    file = archive.open(member)
                except (RuntimeError, zipfile.BadZipFile) as error:  # such as a password, or a rare method
                    yield member.filename, Unreadable(str(error))
                    continue
                yield from _member(read_member, file, member.filename, span, options)

    return read


def cut_zip(file: File, size: int) -> list[Span]:
    """A span is some members."""
    with suppress(zipfile.BadZipFile), storage.open_file(file.url) as content, zipfile.ZipFile(content) as archive:
        spans, start, filled = [], 0, 0
        for stop, member in enumerate(archive.infolist(), 1):
            filled += member.file_size
            if filled >= size or stop == len(archive.infolist()):
                spans.append(Span(file, start, stop))
                start, filled = stop, 0
        return spans
    return [Span(file)]

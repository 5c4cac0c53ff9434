"""Find the files that a path, folder, glob or URL names, and tell whether their content has changed."""

import hashlib
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash
from fsspec.utils import glob_translate

from pfm_core import storage
from pfm_core.errors import Mistake, Outage

_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz", ".tgz": "gzip"}
# Under these keys the filesystems report what changes when a file does; the first one found counts.
_VERSION_KEYS = ("ETag", "etag", "blob_id", "md5Hash", "Last-Modified", "LastModified", "mtime", "created")


@dataclass(frozen=True)
class File:
    url: str
    name: str  # below the folder that was searched, so it survives a move of that folder
    size: int
    stamp: str  # cheap to read, and changes when the content may have

    @property
    def compression(self) -> str | None:
        return _COMPRESSIONS.get(os.path.splitext(self.name)[1].lower())

    @property
    def extension(self) -> str:
        """In lower case, and without the compression's: `.jsonl` for `Web.JSONL.gz`."""
        name = os.path.splitext(self.name)[0] if self.compression else self.name
        return ".tar" if self.name.lower().endswith(".tgz") else os.path.splitext(name)[1].lower()

    def is_unchanged(self) -> bool:
        return (info := _info(self.url)) is not None and _file(self.url, self.name, info) == self


def _info(url: str) -> dict[str, Any] | None:
    """fsspec's `isfile` and `exists` would report an outage as a missing file."""
    with storage.filesystem(url) as (system, path), suppress(FileNotFoundError, NotADirectoryError):
        return dict(system.info(os.path.realpath(path) if storage.is_local(url) else path))
    return None


def _file(url: str, name: str, info: dict[str, Any]) -> File:
    if storage.is_local(url):
        stat = os.stat(url)  # the change time catches an edit that restored the modification time
        return File(url, name, stat.st_size, f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return File(url, name, info["size"] or 0, f"{info['size']} {version}")


def one_file(url: str) -> File:
    if not (info := _info(url)) or info["type"] != "file":
        raise Mistake(f"There is no file {url}.")
    return _file(url, url.partition("?")[0].rpartition("/")[2], info)


def find_files(location: str) -> list[File]:
    """The files at `location`, by name. A path that exists is not a glob; hidden files are left out."""
    root, pattern = location, ""
    while not (info := _info(root)) and re.search(r"[*?\[]", root) and storage.is_seekable(root):
        root, _, last = root.rpartition("/")
        pattern = f"{last}/{pattern}".rstrip("/")
    if not info or (pattern and info["type"] != "directory"):
        raise Mistake(f"{location} does not exist.")
    if info["type"] != "directory":
        return [one_file(location)]

    # A glob that matches a folder takes what is in it.
    matches = re.compile("|".join(map(glob_translate, [pattern, f"{pattern}/**"] if pattern else ["**"])), re.I)
    with storage.filesystem(root) as (system, path):
        listing = _walk(path) if storage.is_local(location) else system.find(path, detail=True)
    found = [
        _file(entry if storage.is_local(location) else system.unstrip_protocol(entry), name, info)
        for entry, info in listing.items()
        if matches.match(name := entry[len(path) :].lstrip("/")) and "/." not in f"/{name}" and entry[-1] != "/"
    ]
    if not found:
        raise Mistake(f"No file matches {location}." if pattern else f"The folder {location} holds no files.")
    return sorted(found, key=lambda file: file.name)


def _walk(root: str) -> dict[str, dict[str, Any]]:
    """Like fsspec's `find`, which would pass over linked folders in silence."""
    found: dict[str, dict[str, Any]] = {}
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=_refuse):
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        found |= {os.path.join(folder, name): {} for name in names}
    return found


def _refuse(error: OSError) -> None:
    raise Mistake(f"Cannot list {error.filename}: {error.strerror}.")


def content_hashes(files: Sequence[File]) -> list[str]:
    """A hash of each local file's bytes, remembered while its stamp lasts; or the stamps of remote files."""
    if not storage.is_local(files[0].url):
        return [file.stamp for file in files]
    memo = str(storage.cache_folder() / "hashes" / storage.digest(files[0].url))
    known = storage.read_json(memo) or {}

    def content_hash(file: File) -> str:
        with open(file.url, "rb") as content:
            return hashlib.file_digest(content, xxhash.xxh3_128).hexdigest()

    keys = [f"{file.url} {file.stamp}" for file in files]
    if new := {key: file for key, file in zip(keys, files, strict=True) if key not in known}:
        with ThreadPoolExecutor() as pool:
            known.update(zip(new, pool.map(content_hash, new.values()), strict=True))
        with suppress(OSError, Outage):  # only a memo
            storage.write_json(memo, {key: known[key] for key in keys})
    return [known[key] for key in keys]

"""Files by path or URL. A written file appears whole or not at all, on a disk as on an object store."""

import io
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec
import xxhash

from pfm_core.errors import Mistake


def is_local(url: str) -> bool:
    return "://" not in url


def is_seekable(url: str) -> bool:
    """Many web servers cannot send part of a file."""
    return not url.startswith(("http://", "https://"))


def filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if is_local(url):
        return fsspec.filesystem("file"), url
    if not is_seekable(url):
        import aiohttp

        patient = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=300)  # a file is read as it is worked on
        return fsspec.filesystem("http", block_size=0, client_kwargs={"timeout": patient, "trust_env": True}), url
    try:
        system, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise Mistake(f"Cannot open {url}: {error}") from None
    return system, path


def cache_folder() -> Path:
    """The user's cache for what belongs to no workspace."""
    import platformdirs

    return platformdirs.user_cache_path("pfm", ensure_exists=True)


def digest(content: Any) -> str:
    """A hash of bytes, or of anything that JSON can hold."""
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return xxhash.xxh3_128_hexdigest(data)


def open_file(url: str) -> IO[bytes]:
    system, path = filesystem(url)
    return open(path, "rb") if is_local(url) else io.BufferedReader(system.open(path, "rb"), 1 << 20)


def read(url: str) -> bytes:
    system, path = filesystem(url)
    return bytes(system.cat_file(path))


@contextmanager
def writing(url: str) -> Iterator[IO[bytes]]:
    """A file that appears at `url` once the block ends without an error."""
    if not is_local(url):
        system, path = filesystem(url)
        with system.open(path, "wb", autocommit=False) as upload:
            yield upload
        upload.commit()
        return
    Path(url).parent.mkdir(parents=True, exist_ok=True)
    draft = Path(url).with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(url)
    finally:
        draft.unlink(missing_ok=True)


def write(url: str, data: bytes) -> None:
    with writing(url) as file:
        file.write(data)


def write_folder(folder: str, files: Mapping[str, bytes]) -> dict[str, str]:
    """Write files in the order given, and return each one's digest."""
    for name, content in files.items():
        write(f"{folder}/{name}", content)
    return {name: digest(content) for name, content in files.items()}


def copy(source: str, destination: str) -> None:
    with open_file(source) as original, writing(destination) as file:
        shutil.copyfileobj(original, file)


def read_json(url: str) -> Any:
    """The file's content, or None if there is no such file."""
    try:
        return json.loads(read(url))
    except FileNotFoundError:
        return None


def write_json(url: str, content: Any) -> None:
    write(url, json.dumps(content, indent=1).encode())


def names(folder: str) -> list[str]:
    """The sorted names in a folder, drafts aside; none if there is no such folder."""
    system, path = filesystem(folder)
    system.invalidate_cache(path)
    try:
        found = [entry.rstrip("/").rpartition("/")[2] for entry in system.ls(path, detail=False)]
    except FileNotFoundError:
        return []
    return sorted(name for name in found if not name.startswith("."))


def remove(url: str) -> None:
    """Remove a file or folder, if it is there."""
    system, path = filesystem(url)
    with suppress(FileNotFoundError):
        if not is_local(url):
            system.rm(path, recursive=True)
        elif os.path.isdir(path):  # fsspec's `rm` would take brackets in a folder's name for a glob
            shutil.rmtree(path)
        else:
            os.remove(path)


@contextmanager
def on_disk(folder: str, wanted: Callable[[str], bool]) -> Iterator[Path]:
    """A local folder with the `wanted` files of `folder`, for libraries that take only paths."""
    if is_local(folder):
        yield Path(folder)
        return
    system, path = filesystem(folder)
    with tempfile.TemporaryDirectory(prefix="pfm-") as copy:
        for name in filter(wanted, names(folder)):
            system.get_file(f"{path}/{name}", f"{copy}/{name}")
        yield Path(copy)

"""Files by path or URL. A written file appears whole or not at all, on a disk as on an object store."""

import errno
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

from pfm_core.errors import Failure, Mistake, Outage


def is_local(url: str) -> bool:
    return "://" not in url


def is_seekable(url: str) -> bool:
    """Many web servers cannot send part of a file."""
    return not url.startswith(("http://", "https://"))


def _filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    if is_local(url):
        return fsspec.filesystem("file"), url
    if not is_seekable(url):
        import aiohttp

        patient = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=300)  # a file is read as it is worked on
        return fsspec.filesystem("http", block_size=0, client_kwargs={"timeout": patient, "trust_env": True}), url
    try:
        return tuple(fsspec.url_to_fs(url, use_listings_cache=False))  # other machines write too
    except (ImportError, ValueError) as error:
        raise Mistake(f"Cannot open {url}: {error}") from None


@contextmanager
def guarded(url: str) -> Iterator[None]:
    """Turn a full disk, and whatever a remote store raises, into an error that no reader takes for damage."""
    try:
        yield
    except (Failure, FileNotFoundError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Outage(f"Cannot write {url}: the disk is full. Make room, for instance with `pfm gc`.") from None
        if is_local(url):
            raise
        if isinstance(error, PermissionError):
            raise Failure(f"Access to {url} was refused: {error}. Check this machine's credentials.") from None
        raise Outage(f"The storage of {url} is out of reach: {error or type(error).__name__}") from None


@contextmanager
def filesystem(url: str) -> Iterator[tuple[fsspec.AbstractFileSystem, str]]:
    """The filesystem, and the path in it, for a block that is `guarded`."""
    with guarded(url):
        yield _filesystem(url)


def cache_folder() -> Path:
    """The user's cache for what belongs to no workspace."""
    import platformdirs

    return platformdirs.user_cache_path("pfm", ensure_exists=True)


def digest(content: Any) -> str:
    """A hash of bytes, or of anything that JSON can hold."""
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return xxhash.xxh3_128_hexdigest(data)


class _Download(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self.url = url
        with filesystem(url) as (system, path):
            # The default reads 50 MB ahead, where a row group is under 1 MB.
            self.file = system.open(path, "rb", **({"cache_type": "none"} if is_seekable(url) else {}))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return is_seekable(self.url)

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self.file.seek(offset, whence))

    def tell(self) -> int:
        return int(self.file.tell())

    def readinto(self, buffer: Any) -> int:
        with guarded(self.url):
            return int(self.file.readinto(buffer))

    def close(self) -> None:
        with suppress(AttributeError):  # it never opened
            self.file.close()
        super().close()


def open_file(url: str) -> IO[bytes]:
    return open(url, "rb") if is_local(url) else io.BufferedReader(_Download(url), 1 << 20)


def read(url: str) -> bytes:
    with filesystem(url) as (system, path):
        return bytes(system.cat_file(path))


@contextmanager
def writing(url: str) -> Iterator[IO[bytes]]:
    """A file that appears at `url` once the block ends without an error."""
    with filesystem(url) as (system, path), _draft(Path(url)) if is_local(url) else _upload(system, path) as file:
        yield file


@contextmanager
def _upload(system: fsspec.AbstractFileSystem, path: str) -> Iterator[IO[bytes]]:
    upload = system.open(path, "wb", autocommit=False)
    try:
        with upload:
            yield upload
    except BaseException:
        with suppress(Exception):  # the store may be what failed
            upload.discard()
        raise
    upload.commit()


@contextmanager
def _draft(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write(url: str, data: bytes) -> None:
    if is_local(url):
        with writing(url) as file:
            file.write(data)
    else:
        with filesystem(url) as (system, path):
            system.pipe_file(path, data)  # one request, where an upload takes three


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
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_json(url: str, content: Any) -> None:
    write(url, json.dumps(content, indent=1).encode())


def names(folder: str) -> list[str]:
    """The sorted names in a folder, drafts aside; none if there is no such folder."""
    try:
        with filesystem(folder) as (system, path):
            found = [entry.rstrip("/").rpartition("/")[2] for entry in system.ls(path, detail=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(name for name in found if not name.startswith("."))


def sizes(folder: str) -> dict[str, int]:
    """The size of every file below a folder, by its path from there."""
    with filesystem(folder) as (system, path):
        return {name[len(path) + 1 :]: info["size"] for name, info in system.find(path, detail=True).items()}


def remove(url: str) -> None:
    """Remove a file or folder, if it is there."""
    with suppress(FileNotFoundError), filesystem(url) as (system, path):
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
    with tempfile.TemporaryDirectory(prefix="pfm-") as copy:
        with filesystem(folder) as (system, path):
            for name in filter(wanted, names(folder)):
                system.get_file(f"{path}/{name}", f"{copy}/{name}")
        yield Path(copy)

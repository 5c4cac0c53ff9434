"""Hand files of this machine to a cluster that does not share its disk, through the workspace."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from pfm_core import storage
from pfm_core.corpus.readers import Span
from pfm_core.errors import Failure
from pfm_core.files import File, find_files, one_file
from pfm_core.models.origin import MODEL, matches
from pfm_flows.engines.cluster import Cluster


class Sharing:
    def __init__(self, cluster: Cluster, folder: str) -> None:
        self.cluster, self.folder = cluster, folder
        self._copies: dict[str, File] = {}  # by the original's path

    def arguments(self, value: Any) -> Any:
        """`value`, with a copy in place of each `File` in it that some node does not have."""
        if self.cluster.is_outside:
            self._upload(set(_files_in(value)))
        return self._swapped(value) if self._copies else value

    def location(self, url: str) -> str:
        """The same for a file, a model's folder or a hub name."""
        if not self.cluster.is_outside or not os.path.exists(url):
            return url
        if os.path.isfile(url):
            return str(self.arguments(one_file(url)).url)
        files = [file for file in find_files(url) if matches(file.name, MODEL)]
        return str(os.path.dirname(self.arguments(files)[0].url))

    def clear(self) -> None:
        if self.cluster.is_outside:
            storage.remove(self.folder)

    def _upload(self, files: set[File]) -> None:
        local = [file for file in files if storage.is_local(file.url) and file.url not in self._copies]
        if local:
            missing = list(set().union(*self.cluster.on_each_node(_missing, local).values()))
            with ThreadPoolExecutor(8) as pool:
                self._copies |= zip([file.url for file in missing], pool.map(self._copy, missing), strict=True)

    def _copy(self, file: File) -> File:
        folder, name = os.path.split(file.url)
        storage.copy(file.url, url := f"{self.folder}/{storage.digest(folder)}/{name}")
        if not file.is_unchanged():
            raise Failure(f"{file.url} changed during the run. Run again once it is complete.")
        return one_file(url)

    def _swapped(self, value: Any) -> Any:
        if isinstance(value, File) and value.url in self._copies:
            return replace(self._copies[value.url], name=value.name)
        if isinstance(value, Span):
            return replace(value, file=self._swapped(value.file))
        return type(value)(map(self._swapped, value)) if isinstance(value, list | tuple) else value


def _files_in(value: Any) -> Iterator[File]:
    if isinstance(value, File | Span):
        yield value if isinstance(value, File) else value.file
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _files_in(member)


def _missing(files: list[File]) -> list[File]:
    return [file for file in files if not file.is_unchanged()]

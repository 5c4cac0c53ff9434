"""What the stages share that read task files."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pfm_core.errors import Mistake
from pfm_core.tasks.examples import labels_file
from pfm_core.tasks.settings import TaskFile
from pfm_flows.stages.stage import file_digest


def digests(stage: str, settings: TaskFile, files: Mapping[str, str | None]) -> dict[str, str]:
    """Of the `files`, by their settings, and of those that reading them takes. `labels` belongs to the first."""
    every = {**files, "map": settings.map and settings.map.rpartition(":")[0]}
    for number, (key, url) in enumerate(files.items()):
        every[f"{key}'s labels"] = url and labels_file(url, settings.without_labels() if number else settings)
    return {
        name: digest for key, url in every.items() if url for name, digest in file_digest(f"{stage}.{key}", url).items()
    }


@contextmanager
def blamed(stage: str) -> Iterator[None]:
    try:
        yield
    except Mistake as error:
        raise Mistake(f"{stage}: {error}") from None

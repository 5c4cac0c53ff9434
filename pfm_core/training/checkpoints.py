"""Checkpoints as safetensors. Each rank writes its slices, and any number of ranks can read them back."""

import re
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch.distributed as dist

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_core.training.zero import MOMENTS, Engine

FORMAT = 1
KEPT = 2


class Checkpoints:
    """`step-N-of-W` in `folder` is a checkpoint once it holds a file from each of its W ranks."""

    def __init__(self, folder: str, engine: Engine) -> None:
        self.folder, self.engine = folder, engine
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, step: int, seconds: float) -> None:
        """Copy this rank's state, and write it while training goes on."""
        self.wait()
        rank, ranks = dist.get_rank(), dist.get_world_size()
        tensors = {
            f"{moment or 'weight'}:{part.name}:{part.start}": part.values.to("cpu", copy=True)
            for moment in (None, *MOMENTS)
            for index, part in enumerate(self.engine.slices(moment))
            if self.engine.zero or index % ranks == rank  # under stage 0 every rank has everything
        }

        def write() -> None:
            content = safetensors.torch.save(tensors, {"format": str(FORMAT), "seconds": str(seconds)})
            storage.write(f"{self.folder}/step-{step:09}-of-{ranks}/rank-{rank:04}.safetensors", content)
            if rank == 0 and len(complete := self._complete()) >= KEPT:
                for name in storage.names(self.folder):
                    if name < complete[-KEPT]:
                        storage.remove(f"{self.folder}/{name}")

        self._writing = self._writer.submit(write)

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def restore(self, batches: list[Any]) -> tuple[int, float]:
        """Load the latest checkpoint, if any. Returns its step, and the seconds of training up to it."""
        latest = [self._complete()[-1:]]
        dist.broadcast_object_list(latest)  # so that all ranks agree, whatever each sees of the folder
        if not latest[0]:
            return 0, 0.0
        url, step = f"{self.folder}/{latest[0][0]}", int(latest[0][0].split("-")[1])
        with storage.on_disk(url, lambda name: True) as folder:
            try:
                files = [safetensors.safe_open(file, "pt") for file in sorted(Path(folder).glob("rank-*"))]
            except safetensors.SafetensorError as error:
                raise Failure(f"{url} is damaged ({error}). Delete it to resume from the one before.") from None
            if int(files[0].metadata()["format"]) > FORMAT:
                raise Failure(f"{url} was written by a newer pfm. Upgrade pfm to resume from it.")
            self.engine.restore(lambda moment: self._fill(files, moment), step, batches)
            return step, float(files[0].metadata()["seconds"])

    def _fill(self, files: list[Any], moment: str | None) -> None:
        """Copy whatever the stored slices have in common with ours."""
        ours = {part.name: part for part in self.engine.slices(moment)}
        for file in files:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                kind, name, offset = key.split(":")
                if kind == (moment or "weight") and (part := ours.get(name)):
                    stored, first = file.get_slice(key), int(offset)
                    start = max(first, part.start)
                    stop = min(first + stored.get_shape()[0], part.start + len(part.values))
                    if start < stop:
                        part.values[start - part.start : stop - part.start] = stored[start - first : stop - first]

    def _complete(self) -> list[str]:
        return [
            name
            for name in storage.names(self.folder)
            if (match := re.fullmatch(r"step-\d+-of-(\d+)", name))
            and len(storage.names(f"{self.folder}/{name}")) == int(match[1])
        ]

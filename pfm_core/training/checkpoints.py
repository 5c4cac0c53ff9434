"""Checkpoints as safetensors. Each rank writes its slices, and any number of ranks can read them back."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch.distributed as dist

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_core.tensors import TensorFile, tensor_digest, write_tensors
from pfm_core.training import history, ranks
from pfm_core.training.zero import Engine

FORMAT = 1
KEPT = 3


class Checkpoints:
    def __init__(self, folder: str, engine: Engine, stable_until: int, parent: str | None) -> None:
        """The last checkpoint up to `stable_until` is never pruned. `parent` is another run's, to start from."""
        self.folder, self.engine, self.stable_until, self.parent = folder, engine, stable_until, parent
        self.damaged: list[str] = []  # what was wrong with each one that we passed over
        self.latest = 0  # the step that was last written or restored
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, step: int, progress: dict[str, Any]) -> None:
        """Copy this rank's state, and write it while training goes on."""
        self.wait()
        rank, world, optimiser = dist.get_rank(), dist.get_world_size(), self.engine.optimiser
        ours = list(optimiser.state.items())
        if not optimiser.partitioned:
            ours = ours[rank::world]
        tensors = {f"{key}:{part.start}": part.values.to("cpu", copy=True) for key, part in ours if len(part.values)}
        scalars = {name: value.item() for name, value in optimiser.scalars.items()}

        def write() -> None:
            slices = {key: [len(values), tensor_digest(values)] for key, values in tensors.items()}
            contents = json.dumps({"progress": progress, "scalars": scalars, "slices": slices})
            metadata = {"format": str(FORMAT), "contents": contents, "digest": storage.digest(contents)}
            url = history.checkpoint_file(self.folder, step, rank, world)
            write_tensors(url, {key: values.shape for key, values in tensors.items()}, tensors.values(), metadata)
            self.latest = step
            if rank == 0:
                history.prune(self.folder, KEPT, self.stable_until)

        self._writing = self._writer.submit(write)

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _complete(self) -> dict[int, str]:
        self.wait()
        dist.barrier()
        inherited = {history.step_of(self.parent): self.parent} if self.parent else {}
        return dict(sorted((inherited | ranks.from_first(lambda: history.checkpoints(self.folder))).items()))

    def earliest(self) -> int:
        """How far back a rollback may go, which is never so far that it gives the run up."""
        return [0, *self._complete()][-KEPT:][0]

    def restore(self, before: float) -> tuple[int, dict[str, Any], str]:
        """Load the latest sound checkpoint, or else the initial weights. Returns its step, progress and run."""
        step, progress, folder = 0, {}, self.folder
        candidates = [url for saved, url in self._complete().items() if saved < before]
        for url in reversed(candidates):
            try:
                found, fault = self._load(url), None
            except (ValueError, KeyError, TypeError) as error:
                fault = f"{url} is damaged: {error}"
            if not (faults := list(filter(None, ranks.from_each(fault)))):
                step, progress, folder = history.step_of(url), found, url.rsplit("/", 2)[0]
                self.engine.spread()
                break
            self.damaged.append(faults[0])
        else:
            if len(candidates) > 1:  # the storage may be at fault, and starting over would remove them for good
                raise Failure(
                    f"No checkpoint is sound; {self.damaged[0]}. Restore {self.folder}/checkpoints from a copy, "
                    "or delete it to start over."
                )
            self.engine.initialise()
        # What is left of later ones must not be mixed with the files that we are going to write.
        ranks.from_first(lambda: history.remove_after(self.folder, step))
        self.latest = step
        return step, progress, folder

    def _load(self, url: str) -> dict[str, Any]:
        """Copy whatever the stored slices have in common with ours, checking each one that is read."""
        optimiser = self.engine.optimiser
        missing = sum(len(part.values) for part in optimiser.state.values())
        for name in storage.names(url):
            with storage.open_file(f"{url}/{name}") as stream:
                file = TensorFile(stream)
                if storage.digest(file.metadata["contents"]) != file.metadata["digest"]:
                    raise ValueError(f"the header of {name} fails its checksum")
                if int(file.metadata["format"]) > FORMAT:
                    raise Failure(f"{url} was written by a newer pfm. Upgrade pfm to resume from it.")
                contents = json.loads(file.metadata["contents"])
                for stored, (length, digest) in contents["slices"].items():
                    key, _, offset = stored.rpartition(":")
                    if not (part := optimiser.state.get(key)):
                        continue
                    first = int(offset)
                    start, stop = max(first, part.start), min(first + length, part.start + len(part.values))
                    if start < stop:
                        if tensor_digest(values := file.read(stored)) != digest:
                            raise ValueError(f"{key} in {name} fails its checksum")
                        part.values[start - part.start : stop - part.start] = values[start - first : stop - first]
                        missing -= stop - start
        if missing:
            raise ValueError("it lacks some of the weights or their state")
        for name, value in contents["scalars"].items():
            optimiser.scalars[name].fill_(value)
        return dict(contents["progress"])

"""What a running stage has at hand."""

import functools
import pkgutil
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from pfm_core import storage
from pfm_core.pieces import Store
from pfm_flows.engines.cluster import Cluster
from pfm_flows.stages.sharing import Sharing
from pfm_flows.stages.stage import Inputs, Output
from pfm_flows.terminal import Terminal

_BEACON_SECONDS = 0.5


@dataclass(frozen=True)
class Call:
    """Work on one piece of input."""

    key: Any  # all that decides its result
    arguments: tuple[Any, ...]
    size: int  # for the progress bar


@dataclass
class Beacon:
    """Tells the driver how far a worker is, through a file in the stage's folder."""

    url: str
    written: float = 0

    def __call__(self, done: float, total: float) -> None:
        if time.monotonic() - self.written > _BEACON_SECONDS or done == total:
            self.written = time.monotonic()
            storage.write_json(self.url, {"done": done, "total": total})


@dataclass(frozen=True)
class Job:
    folder: str
    identity: dict[str, Any]  # all that the key was made from
    inputs: Inputs
    store: Store
    cluster: Cluster
    terminal: Terminal
    forced: bool
    receipts: list[str] = field(default_factory=list)  # those that it relies on, for `gc` to leave

    @functools.cached_property
    def sharing(self) -> Sharing:
        return Sharing(self.cluster, f"{self.folder}/inputs")

    def map(self, function: Callable[..., Any], calls: Sequence[Call], unit: str) -> list[Any]:
        """Each call's result, from the workspace if any run has finished that call, and else from Ray."""
        names = [f"receipts/{storage.digest([function.__name__, call.key])}.json" for call in calls]
        urls = [self.store.url(name) for name in names]
        if calls:
            self.receipts.extend(names)
            storage.write_json(f"{self.folder}/receipts.json", self.receipts)
        with ThreadPoolExecutor(16) as pool:
            results = [None] * len(urls) if self.forced else list(pool.map(storage.read_json, urls))
        if missing := [index for index, result in enumerate(results) if result is None]:
            self.cluster.connect()
            done, total = 0, sum(calls[index].size for index in missing)
            self.terminal.progress(done, total, unit)
            arguments = self.sharing.arguments([calls[index].arguments for index in missing])
            work = ((urls[index], function, each) for index, each in zip(missing, arguments, strict=True))
            for place, result in self.cluster.each(_with_receipt, work):
                results[missing[place]] = result
                done += calls[missing[place]].size
                self.terminal.progress(done, total, unit)
        return results

    def score(self, function: str, *arguments: Any) -> Any:
        """Call `module:function` with a GPU or a node's CPUs, and show the progress that it reports."""
        return self.score_each(function, [arguments])[0]

    def score_each(self, function: str, calls: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Likewise, side by side. The progress shown is the first one's."""
        resources = self.cluster.resources()
        cpus, gpus = resources.threads(min(len(calls), resources.units)), int(bool(resources.gpus))
        others = [
            self.cluster.submit(_score, cpus, function, *each, num_cpus=cpus, num_gpus=gpus) for each in calls[1:]
        ]
        return [
            self.watch(_score, cpus, function, *calls[0], cpus=cpus, gpus=gpus, unit="texts"),
            *self.cluster.get(others),
        ]

    def watch(self, function: Callable[..., Any], *arguments: Any, cpus: int, gpus: int = 0, unit: str) -> Any:
        """Call `function` on one node, with a last argument to which it reports its progress."""
        beacon, shown = Beacon(f"{self.folder}/progress.json"), None
        storage.remove(beacon.url)
        result = self.cluster.submit(function, *arguments, beacon, num_cpus=cpus, num_gpus=gpus)
        self.terminal.note("starting workers")
        work = result.future()
        while not wait([work], _BEACON_SECONDS / 2).done:
            if (progress := storage.read_json(beacon.url)) and progress != shown:
                self.terminal.progress(**(shown := progress), unit=unit)
        storage.remove(beacon.url)
        return self.cluster.get(result)

    def train(self, function: str, usual_workers: int | None, **arguments: Any) -> Output:
        """Run a training function of `pfm_core` on Ray, to its end."""
        self.cluster.connect()  # before the next line imports Ray, which reads its settings then
        from pfm_flows.engines.supervisor import supervise

        arguments["folder"] = self.folder
        return Output.of_folder(*supervise(self.cluster, function, arguments, usual_workers, self.terminal))


def _score(threads: int, function: str, *arguments: Any) -> Any:
    import torch

    torch.set_num_threads(threads)
    return pkgutil.resolve_name(function)(*arguments)


def _with_receipt(url: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    result = function(*arguments)
    storage.write_json(url, result)
    return result

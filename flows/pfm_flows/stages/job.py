"""What a running stage has at hand."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

from pfm_core import storage
from pfm_core.pieces import Store
from pfm_flows.engines.cluster import Cluster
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

    def map(self, function: Callable[..., Any], calls: Sequence[Call], unit: str) -> list[Any]:
        """Each call's result, from the workspace if any run has finished that call, and else from Ray."""
        urls = [self.store.url(f"receipts/{storage.digest([function.__name__, call.key])}.json") for call in calls]
        with ThreadPoolExecutor(16) as pool:
            results = [None] * len(urls) if self.forced else list(pool.map(storage.read_json, urls))
        if missing := [index for index, result in enumerate(results) if result is None]:
            self.cluster.connect()
            done, total = 0, sum(calls[index].size for index in missing)
            self.terminal.progress(done, total, unit)
            work = ((urls[index], function, calls[index].arguments) for index in missing)
            for place, result in self.cluster.each(_with_receipt, work):
                results[missing[place]] = result
                done += calls[missing[place]].size
                self.terminal.progress(done, total, unit)
        return results

    def beacon(self) -> Beacon:
        storage.remove(f"{self.folder}/progress.json")
        return Beacon(f"{self.folder}/progress.json")

    def watch(self, work: Future[Any], beacon: Beacon, unit: str) -> None:
        """Show the beacon's progress until the work is over."""
        shown = None
        self.terminal.note("starting workers")
        while not wait([work], _BEACON_SECONDS / 2).done:
            if (progress := storage.read_json(beacon.url)) and progress != shown:
                self.terminal.progress(**(shown := progress), unit=unit)
        storage.remove(beacon.url)

    def train(self, function: str, usual_workers: int | None, **arguments: Any) -> Output:
        """Run a training function of `pfm_core` on Ray, to its end."""
        self.cluster.connect()  # before the next line imports Ray, which reads its settings then
        from pfm_flows.engines.supervisor import supervise

        arguments["folder"] = self.folder
        return Output.of_folder(*supervise(self.cluster, function, arguments, usual_workers, self.terminal))


def _with_receipt(url: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    result = function(*arguments)
    storage.write_json(url, result)
    return result

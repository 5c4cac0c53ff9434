"""Ray: started or joined when a stage first needs it."""

import os
import secrets
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from pfm_core import storage
from pfm_core.errors import Failure, Mistake
from pfm_core.training.hardware import Hardware
from pfm_flows.engines.reaper import MARK, deaf_to_sigterm, reaped
from pfm_flows.engines.resources import Resources

_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first that it reads


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put signals off until the block ends, and keep our handlers.

    Ray can crash the process if it is stopped while it starts, and its own handler makes a cancellation a crash.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received = []
    stops = (signal.SIGINT, signal.SIGTERM)
    usual = {number: signal.signal(number, lambda number, frame: received.append(number)) for number in stops}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def embedded_ray() -> Iterator[None]:
    """Ray on this machine alone: on loopback, behind a token, and calling nobody."""
    # Ray reads these as it is imported, and its processes inherit them.
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0", "RAY_worker_niceness": "0"}
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_AUTH_TOKEN", _TOKEN)
    import ray
    from ray._private import node, ray_constants

    with reaped() as folder, mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        workers = {MARK: folder, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        try:
            # The API server starts even without a dashboard, and asks the cloud providers' metadata
            # addresses where it runs. There is no setting against that, and nothing here needs the server.
            with (
                deaf_to_sigterm(),
                _uninterrupted(),
                mock.patch.dict(os.environ, workers),
                mock.patch.object(node.Node, "start_api_server"),
            ):
                ray.init("local", include_dashboard=False, _temp_dir=folder)
            yield
        finally:
            with mock.patch("subprocess.Popen.terminate", subprocess.Popen.kill):  # they would not hear it
                ray.shutdown()


class Cluster(ExitStack):
    def __init__(self, address: str, workspace: str | None = None) -> None:
        """The nodes of an outside cluster are checked for whether they reach the `workspace`."""
        super().__init__()
        self.address, self.workspace = address, workspace
        self._remote: Any = None
        self._gpu_remote: Any = None

    @property
    def is_outside(self) -> bool:
        return self.address != "local"

    def connect(self) -> Any:
        """The `ray` module, connected. A program that has started Ray itself keeps its own."""
        if not _is_connected():
            self.enter_context(self._joined() if self.is_outside else embedded_ray())
        import ray

        if not self._remote:
            self._remote = ray.remote(_call)
            self._gpu_remote = ray.remote(max_calls=1)(_call_once)  # only ending a worker frees its GPU's memory
            if self.is_outside and self.workspace:
                self._check_reach(self.workspace)
        return ray

    @contextmanager
    def _joined(self) -> Iterator[None]:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        try:
            with _uninterrupted():
                ray.init(self.address)
        except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise Mistake(f"cluster.address: cannot join a Ray cluster at {self.address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()

    def resources(self) -> Resources:
        nodes = {node["NodeID"]: node["Resources"] for node in self.connect().nodes() if node["Alive"]}
        cpus, gpus = ({name: int(has[kind]) for name, has in nodes.items() if has.get(kind)} for kind in ("CPU", "GPU"))
        return Resources(cpus, gpus)

    def survey(self) -> tuple[Resources, Hardware]:
        """What there is to train on, and one of its machines. An embedded Ray is not started for this."""
        if not self.is_outside and not _is_connected():
            hardware = Hardware.here()
            return Resources({"": hardware.cores}, {"": hardware.gpus} if hardware.gpus else {}), hardware
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        resources = self.resources()
        if not (node := next(iter(resources.gpus or resources.cpus), None)):
            raise Mistake(f"cluster.address: the cluster at {self.address} has no CPUs and no GPUs.")
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        probe = _hardware_with_gpus if resources.gpus else Hardware.without_gpus
        return resources, self.get(self.submit(probe, num_cpus=0, scheduling_strategy=there))

    def on_each_node(self, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
        """The function's result on each node that does work, by the node's address."""
        nodes, asked = self.connect().nodes(), {}
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        for node in nodes:
            if node["Alive"] and node["Resources"].keys() & {"CPU", "GPU"}:
                there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
                name = f"{node['NodeManagerAddress']}:{node['NodeManagerPort']}"
                asked[name] = self.submit(function, *arguments, num_cpus=0, scheduling_strategy=there)
        return {name: self.get(answer) for name, answer in asked.items()}

    def _check_reach(self, folder: str) -> None:
        """Results that a node wrote to a disk of its own would be lost."""
        storage.write_json(probe := f"{folder}/.probe-{secrets.token_hex(8)}", True)
        try:
            answers = self.on_each_node(_fault_reading, probe)
        finally:
            storage.remove(probe)
        for node, fault in answers.items():
            if fault:
                raise Mistake(f"workspace: the Ray node {node} cannot reach {folder}: {fault}")

    def submit(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """A reference to `function(*arguments)`. An argument may be a reference, or a list of them."""
        self.connect()
        remote = self._gpu_remote if options.get("num_gpus") else self._remote
        return remote.options(name=function.__name__, **options).remote(function, *arguments)

    def scatter(self, parts: int, function: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
        """A reference to each of the `parts` results in the list that `function` returns."""
        if parts == 1:  # of which Ray would return the list itself
            return [self.submit(_only, function, *arguments)]
        return list(self.submit(function, *arguments, num_returns=parts))

    def get(self, reference: Any) -> Any:
        ray = self.connect()
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, Failure) else error) from None

    def each(self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """The index and result of each call, as it finishes. Only a few wait in Ray at a time."""
        waiting: dict[Any, int] = {}
        limit = 4 * max(1, sum(self.resources().cpus.values()))

        def finished() -> tuple[int, Any]:
            [ready], _ = self.connect().wait(list(waiting))
            return waiting.pop(ready), self.get(ready)

        for index, arguments in enumerate(calls):
            waiting[self.submit(function, *arguments)] = index
            if len(waiting) == limit:
                yield finished()
        while waiting:
            yield finished()


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _fault_reading(probe: str) -> str | None:
    try:
        return None if storage.read_json(probe) else "it sees other files there. Use an s3:// URL or a shared disk."
    except Failure as error:
        return str(error)


def _hardware_with_gpus() -> Hardware:
    with mock.patch.dict(os.environ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray hides the GPUs from a task that takes none
        return Hardware.here()


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    import ray

    def fetched(argument: Any) -> Any:
        listed = isinstance(argument, list) and argument and isinstance(argument[0], ray.ObjectRef)
        return ray.get(argument) if listed else argument

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # a task has one CPU
    return function(*map(fetched, arguments))


def _call_once(function: Callable[..., Any], *arguments: Any) -> Any:
    """Ray counts a worker's calls by function, so this one needs a name of its own."""
    return _call(function, *arguments)


def _only(function: Callable[..., list[Any]], *arguments: Any) -> Any:
    [result] = function(*arguments)
    return result

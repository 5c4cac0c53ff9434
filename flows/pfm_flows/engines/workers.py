"""Training workers: a Ray actor for each rank, in one process group."""

import os
import pkgutil
import socket
import sys
import tempfile
import threading
import traceback
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pfm_core.errors import Failure
from pfm_core.redaction import redacted
from pfm_core.training.pulse import Pulse, Stopped
from pfm_flows.engines.reaper import MARK


@dataclass
class Status:
    """`state` is running, done, stopped, refused (a `Failure`), full (out of memory), crashed or dead."""

    state: str = "running"
    outcome: Any = None  # the function's result, or what went wrong
    pulse: Pulse = field(default_factory=Pulse)


class Worker:
    """Trains in a thread, so that it can say how it is doing at any time."""

    def __init__(self) -> None:
        self.status = Status()
        self.status.pulse.stop_on_sigterm()

    def locate(self) -> tuple[str, str, list[str]]:
        """Its node, a description for people, and its GPUs."""
        place = f"process {os.getpid()} on {socket.gethostname()}"
        return ray.get_runtime_context().get_node_id(), place, [str(gpu) for gpu in ray.get_gpu_ids()]

    def meeting_point(self, one_machine: bool) -> str:
        """Where the ranks find each other: a file if they can, since that opens no port."""
        if one_machine:
            return f"file://{os.environ.get(MARK, tempfile.gettempdir())}/ranks-{uuid.uuid4().hex}"
        with socket.create_server((address := ray.util.get_node_ip_address(), 0)) as probe:
            return f"tcp://{address}:{probe.getsockname()[1]}"

    def start(self, environment: Mapping[str, str], meeting: str, function: str, arguments: Mapping[str, Any]) -> None:
        os.environ |= environment
        self.thread = threading.Thread(target=self._run, args=(meeting, function, arguments), daemon=True)
        self.thread.start()

    def poll(self, stop: bool) -> Status:
        self.status.pulse.stopping |= stop
        return self.status

    def stack(self) -> str:
        frame = sys._current_frames().get(self.thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def _run(self, meeting: str, function: str, arguments: Mapping[str, Any]) -> None:
        state, outcome, pulse = "done", None, self.status.pulse
        try:
            _join(meeting)
            outcome = pkgutil.resolve_name(function)(**arguments, pulse=pulse)
        except Stopped:
            state = "stopped"
        except Failure as error:
            state, outcome = "refused", error
        except BaseException as error:
            print(redacted(traceback.format_exc()), file=sys.stderr)
            full = type(error).__name__ == "OutOfMemoryError"
            state, outcome = "full" if full else "crashed", f"{type(error).__name__}: {error}".splitlines()[0]
        self.status = Status(state, outcome, pulse)


def _join(meeting: str) -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    if on_gpu := os.environ["DS_ACCELERATOR"] == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    patience = timedelta(hours=2)  # the supervisor notices a stall long before, and can say whose it is
    dist.init_process_group("nccl" if on_gpu else "gloo", meeting, patience, ranks, rank)


class Team:
    """The workers of one attempt. Leaving the block ends them, and frees what they had reserved."""

    def __init__(self, reservation: PlacementGroup) -> None:
        self.reservation = reservation
        self.actors: list[Any] = []
        for index, bundle in enumerate(reservation.bundle_specs):
            options = {"num_cpus": bundle.get("CPU", 0), "num_gpus": bundle.get("GPU", 0)}
            there = PlacementGroupSchedulingStrategy(reservation, index)
            self.actors.append(ray.remote(Worker).options(**options, scheduling_strategy=there).remote())
        self.statuses = [Status() for _ in self.actors]
        self.places: list[str] = []
        self._asked: dict[int, Any] = {}

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, *error: object) -> None:
        for actor in self.actors:
            ray.kill(actor)
        ray.util.remove_placement_group(self.reservation)

    def start(self, function: str, arguments: Mapping[str, Any], threads: int) -> None:
        """Call `module:function` on every rank. Ranks on one node get neighbouring numbers."""
        located = zip(ray.get([actor.locate.remote() for actor in self.actors]), self.actors, strict=True)
        found, actors = zip(*sorted(located, key=lambda pair: pair[0]), strict=True)
        self.actors, self.places = list(actors), [place for _, place, _ in found]
        nodes = [node for node, _, _ in found]
        meeting = ray.get(self.actors[0].meeting_point.remote(len(set(nodes)) == 1))
        shared = ray.put(arguments)
        started = []
        for rank, (actor, node) in enumerate(zip(self.actors, nodes, strict=True)):
            gpus = [gpu for theirs, _, gpus in found if theirs == node for gpu in gpus]  # NCCL needs to see them all
            environment = {"RANK": rank, "WORLD_SIZE": len(nodes), "OMP_NUM_THREADS": threads}
            environment |= {"LOCAL_RANK": rank - nodes.index(node), "LOCAL_WORLD_SIZE": nodes.count(node)}
            devices = {"DS_ACCELERATOR": "cuda" if gpus else "cpu", "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
            named = {name: str(value) for name, value in environment.items()} | devices
            started.append(actor.start.remote(named, meeting, function, shared))
        ray.get(started)

    def poll(self, stop: bool, seconds: float) -> list[int]:
        """Bring `statuses` up to date. Returns the ranks that have not answered within `seconds`."""
        for rank, actor in enumerate(self.actors):
            if rank not in self._asked and self.statuses[rank].state == "running":
                self._asked[rank] = actor.poll.remote(stop)
        answered = set(ray.wait(list(self._asked.values()), num_returns=len(self._asked), timeout=seconds)[0])
        for rank in [rank for rank, question in self._asked.items() if question in answered]:
            try:
                self.statuses[rank] = ray.get(self._asked.pop(rank))
            except ray.exceptions.RayError as error:
                print(error)
                full = isinstance(error, ray.exceptions.OutOfMemoryError)  # Ray ends a worker before the system would
                self.statuses[rank] = Status("full" if full else "dead", "too little memory", self.statuses[rank].pulse)
        return list(self._asked)

    def name(self, rank: int) -> str:
        return f"rank {rank} ({self.places[rank]})"

    def log_stack(self, rank: int) -> None:
        try:
            print(f"Where {self.name(rank)} stands:\n{ray.get(self.actors[rank].stack.remote(), timeout=2)}")
        except ray.exceptions.RayError:
            print(f"{self.name(rank)} does not say where it stands.")

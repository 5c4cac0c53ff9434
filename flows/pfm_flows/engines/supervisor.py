"""Keep a training run going on Ray: restart it after a fault, and resize it as the cluster changes."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from pfm_core.errors import Failure, Mistake, Outage
from pfm_core.training.settings import Placement, Workers
from pfm_flows.engines.cluster import Cluster
from pfm_flows.engines.stalls import StallWatch
from pfm_flows.engines.workers import Team
from pfm_flows.summary import standing
from pfm_flows.terminal import Terminal

_ATTEMPTS = 3  # in a row that get no further
_POLL_SECONDS, _RESIZE_SECONDS = 0.25, 10
_REPLACEMENT_SECONDS = 600  # for which we wait for lost nodes, when too few are left
_ENDED = ("done", "stopped")


@dataclass(frozen=True)
class Ending:
    state: str  # as in `Status`, or stalled
    outcome: Any


def supervise(
    cluster: Cluster, function: str, arguments: Mapping[str, Any], usual_workers: int | None, terminal: Terminal
) -> tuple[dict[str, str], dict[str, Any]]:
    """Call `module:function` on every rank until it returns. Gives rank 0's result, with the count of restarts."""
    placement: Placement = arguments["placement"]
    wanted = cluster.resources().wanted(placement.workers, usual_workers)
    restarts, furthest, fruitless = 0, 0, 0
    while True:
        with Team(_reserve(cluster, wanted, terminal, _REPLACEMENT_SECONDS if restarts else 0)) as team:
            terminal.note("starting workers")
            try:
                threads = cluster.resources().threads(len(team.actors))
                team.start(function, {**arguments, "placement": placement}, threads)
                ending = _watch(team, cluster, wanted, placement, terminal)
            except ray.exceptions.RayActorError as error:
                ending = Ending("dead", f"a worker did not start ({str(error).splitlines()[0]})")
            except BaseException:
                _save_first(team, terminal)
                raise
        if ending.state == "done":
            files, stats = ending.outcome
            return files, stats | {"restarts": restarts}
        if ending.state == "refused":
            raise ending.outcome

        pulse, restarts = team.statuses[0].pulse, restarts + 1
        reached = (pulse.latest or {}).get("step", 0)
        if ending.state == "full" and pulse.micro_batch > 1:
            placement = placement.model_copy(update={"micro_batch": pulse.micro_batch // 2})
        elif ending.state != "stopped":
            fruitless, furthest = (1, reached) if reached > furthest else (fruitless + 1, furthest)
            if fruitless == _ATTEMPTS:
                raise Failure(
                    f"Training failed {_ATTEMPTS} times without getting past step {furthest}. The last time, "
                    f"{ending.outcome}."
                )
        event = "stalled" if ending.state == "stalled" else None
        terminal.warn(f"Restarting the workers from the last checkpoint: {ending.outcome}.", event)


def _reserve(cluster: Cluster, wanted: Workers, terminal: Terminal, patience: float) -> PlacementGroup:
    """Room for as many workers as can be had. We wait for what others are using, but not for what isn't there."""
    free, deadline = float("inf"), time.monotonic() + patience
    while True:
        resources = cluster.resources()
        try:
            count = resources.count(wanted, free)
        except Mistake as shortage:
            if time.monotonic() >= deadline:
                raise
            terminal.note(f"waiting for lost nodes to be replaced; {shortage}")
            time.sleep(1)
            continue
        reservation: PlacementGroup = ray.util.placement_group([resources.bundle(count)] * count)
        if reservation.wait(3):
            return reservation
        ray.util.remove_placement_group(reservation)
        free = ray.available_resources().get(resources.kind, 0)
        terminal.note(f"waiting for other work to free {resources.kind}s for {wanted.min} workers")


def _watch(team: Team, cluster: Cluster, wanted: Workers, placement: Placement, terminal: Terminal) -> Ending:
    size = larger = len(team.actors)
    stalls = StallWatch(size, placement.stall_after.total_seconds())
    looked = sized = time.monotonic()
    saved_at: dict[int, float] = {}  # when we first heard of the checkpoint of each step
    while not all(status.state in _ENDED for status in team.statuses):
        time.sleep(_POLL_SECONDS)
        silent = team.poll(larger > size, _POLL_SECONDS)
        if any(status.state not in ("running", *_ENDED) for status in team.statuses):
            return _first_cause(team)
        if latest := team.statuses[0].pulse.latest:
            detail = f"{standing(latest)}  {latest['tokens'] / latest['seconds']:,.0f} tokens/s"
            if saved := min(status.pulse.saved for status in team.statuses):
                age = time.monotonic() - saved_at.setdefault(saved, time.monotonic())
                detail += f"  checkpoint {timedelta(seconds=round(age))} old"
            terminal.progress(latest["step"], team.statuses[0].pulse.steps, "steps", detail)

        # A long gap means that we were suspended ourselves, which is not the workers' fault.
        seconds, looked = min(time.monotonic() - looked, 4 * _POLL_SECONDS), time.monotonic()
        if stalled := stalls.stalled([status.pulse for status in team.statuses], silent, seconds):
            for rank in stalled:
                team.log_stack(rank)
            return Ending("stalled", f"{' and '.join(map(team.name, stalled))} stalled")
        if latest and larger == size < wanted.max and looked - sized > _RESIZE_SECONDS:
            resources, sized = cluster.resources(), looked
            room = min(resources.units, size + int(ray.available_resources().get(resources.kind, 0)))
            larger = max(size, min(wanted.max, room))
    if team.statuses[0].state == "done":
        return Ending("done", team.statuses[0].outcome)
    return Ending("stopped", f"there is room for {larger} now" if larger > size else "one was told to end")


def _first_cause(team: Team) -> Ending:
    """When one rank fails, the others soon crash for want of it. Name the one that began it."""
    first = [status.state != "running" for status in team.statuses]
    time.sleep(2 * _POLL_SECONDS)
    silent = team.poll(False, seconds=3)
    for state in ("refused", "full", "dead", "silent", "crashed"):
        for rank in sorted(range(len(first)), key=lambda rank: not first[rank]):
            status, name = team.statuses[rank], team.name(rank)
            if state == "silent" and rank in silent:
                return Ending("dead", f"{name} was lost")
            if status.state == state == "refused":
                return Ending(state, _placed(status.outcome, team, rank))
            if status.state == state:
                return Ending(state, f"{name} died" if state == "dead" else f"{name} failed with {status.outcome}")
    raise AssertionError("some rank has failed")


def _placed(failure: Failure, team: Team, rank: int) -> Failure:
    """An outage is one rank's, and keeps us from looking for checkpoints. Any other failure is that of all ranks."""
    if not isinstance(failure, Outage):
        return failure
    saved = min(status.pulse.saved for status in team.statuses)
    checkpoint = f"The last checkpoint is of step {saved:,}." if saved else "There is no checkpoint yet."
    return Outage(f"{failure}\nThis stopped {team.name(rank)}. {checkpoint}")


def _save_first(team: Team, terminal: Terminal) -> None:
    """We are being interrupted. Let the workers write a checkpoint, unless we are interrupted again."""
    if not team.statuses[0].pulse.latest:
        return
    terminal.warn("Saving a checkpoint before stopping. Interrupt again to stop at once.")
    stalls = StallWatch(len(team.actors), limit=60)
    while all(status.state == "running" for status in team.statuses):
        time.sleep(_POLL_SECONDS)
        silent = team.poll(True, _POLL_SECONDS)
        if stalls.stalled([status.pulse for status in team.statuses], silent, _POLL_SECONDS):
            return

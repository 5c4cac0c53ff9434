"""Leases make one run wait for another. A dead run's lease is free at once on a disk, and in seconds on a store."""

import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_flows.workspace import Workspace

_BEAT_SECONDS, _DEAD_SECONDS = 2, 12

OnWait = Callable[[], None]  # called while a living holder keeps us waiting; it may raise to give up
Check = Callable[[], None]  # raises if the lease has been lost


class Taken(Exception):
    """Another process holds the lease."""


def give_up() -> None:
    raise Taken


@contextmanager
def lease(workspace: Workspace, name: str, on_wait: OnWait) -> Iterator[Check]:
    url = f"{workspace.root}/leases/{name}"
    with (_lock if storage.is_local(url) else _claim)(url, on_wait) as check:
        yield check


@contextmanager
def recipe_lease(workspace: Workspace, recipe: str, on_wait: OnWait) -> Iterator[Check]:
    """Keeps out other runs of the recipe, and whatever takes the `whole_workspace`."""
    if recipe not in workspace.recipes():
        with lease(workspace, "workspace", on_wait):
            workspace.record_uses(recipe, "usual", {})
    with lease(workspace, f"recipe-{recipe}", on_wait) as check:
        yield check


@contextmanager
def whole_workspace(workspace: Workspace, on_wait: OnWait) -> Iterator[None]:
    """No run is under way, and none starts, until the block ends."""
    with lease(workspace, "workspace", on_wait), ExitStack() as stack:
        for recipe in workspace.recipes():
            stack.enter_context(lease(workspace, f"recipe-{recipe}", on_wait))
        yield


@contextmanager
def _lock(path: str, on_wait: OnWait) -> Iterator[Check]:
    lock = filelock.FileLock(path)
    with storage.guarded(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except filelock.Timeout:
                on_wait()
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def _claim(folder: str, on_wait: OnWait) -> Iterator[Check]:
    """Whoever finds their claim alone in the folder holds the lease, and keeps changing it to show that they live.

    That needs neither conditional writes nor clocks that agree.
    """
    name, released = uuid.uuid4().hex, threading.Event()
    url = f"{folder}/{name}"

    def beat() -> None:
        while not released.wait(_BEAT_SECONDS):
            with suppress(Failure):
                if (count := storage.read_json(url)) is not None:
                    storage.write_json(url, count + 1)
        with suppress(Failure):  # then it counts as dead soon
            storage.remove(url)

    def check() -> None:
        if storage.names(folder) != [name]:
            raise Failure("Another run took over while this one did not answer. Run again to use its results.")

    while True:
        _outwait(folder, on_wait)
        storage.write_json(url, 0)
        if storage.names(folder) == [name]:
            break
        storage.remove(url)
        time.sleep(random.random())
    (beating := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield check
    finally:
        released.set()
        beating.join(_BEAT_SECONDS * 2)  # the store may be out of reach


def _outwait(folder: str, on_wait: OnWait) -> None:
    seen: dict[str, tuple[int | None, float]] = {}  # each claim's count, and since when it has stood still
    while claims := storage.names(folder):
        for name in claims:
            count = storage.read_json(f"{folder}/{name}")
            before, since = seen.setdefault(name, (count, time.monotonic()))
            if count is not None and count != before:
                seen[name] = count, time.monotonic()
                on_wait()
            elif time.monotonic() - since > _DEAD_SECONDS:
                storage.remove(f"{folder}/{name}")
        time.sleep(0.5)

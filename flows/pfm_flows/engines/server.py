"""The Prefect server: the user's own, the one behind `pfm ui`, or one that lasts for a run."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import filelock
import httpx

from pfm_core import storage
from pfm_core.errors import Failure, Mistake
from pfm_flows.engines.reaper import MARK, reaped

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 180
_SILENT = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "DO_NOT_TRACK": "1",
}


def _home() -> Path:
    """Holds the database that all of a user's runs share."""
    home = Path(os.environ.setdefault("PREFECT_HOME", str(storage.cache_folder() / "prefect")))
    home.mkdir(parents=True, exist_ok=True)
    return home


def _is_up(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", timeout=5, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def _running_ui() -> str | None:
    url = storage.read_json(str(_home() / "ui.json"))
    return url if url and _is_up(url) else None


def _free_port(wanted: int = 0) -> int:
    with socket.create_server((_LOOPBACK, wanted)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def _server(
    port: int, settings: Mapping[str, str], log: IO[bytes] | None, meanwhile: Callable[[], object]
) -> Iterator[subprocess.Popen[bytes]]:
    home, origin = _home(), f"http://{_LOOPBACK}:{port}"
    command = [sys.executable, "-P", "-m", "uvicorn", "--factory", "prefect.server.api.server:create_app"]
    command += ["--host", _LOOPBACK, "--port", str(port), "--log-level", "warning"]
    with ExitStack() as stack:
        environment = os.environ | _SILENT | {MARK: stack.enter_context(reaped()), **settings}
        environment["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = origin
        environment["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = f"{environment[MARK]}/ui"
        environment["PREFECT_API_URL"] = f"{origin}/api"
        with filelock.FileLock(home / "start.lock"):  # two servers must not migrate the database at once
            # In a session of its own it outlives Ctrl-C, and so can record it.
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
            stack.callback(_stop, process)
            meanwhile()
            deadline = time.monotonic() + _START_SECONDS
            while not _is_up(f"{origin}/api"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The Prefect server, with its database in {home}, did not start.")
                time.sleep(0.1)
        yield process


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):  # then it is reaped
        process.wait(5)


def serve_ui(port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted. Runs that start meanwhile use this server."""
    address, log = _home() / "ui.json", _home() / "ui.log"
    try:
        url = f"http://{_LOOPBACK}:{_free_port(port)}"
    except OSError as error:
        raise Mistake(
            f"Cannot serve on port {port}: {os.strerror(error.errno or 0)}. Choose another with --port."
        ) from None
    settings = {"PREFECT_SERVER_UI_ENABLED": "true", "PREFECT_SERVER_UI_API_URL": "/api"}
    with suppress(KeyboardInterrupt), log.open("wb") as output, _server(port, settings, output, list) as process:
        storage.write_json(str(address), f"{url}/api")
        try:
            on_ready(url)
            process.wait()
        finally:
            address.unlink(missing_ok=True)
        raise Failure(f"The Prefect server stopped. The details are in {log}.")


@contextmanager
def connection() -> Iterator[None]:
    """Within the block, flows report to a server."""
    _home()
    for name, value in _SILENT.items():
        os.environ.setdefault(name, value)
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if _LOOPBACK not in bypass.split(",") and bypass != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{bypass},{_LOOPBACK}".lstrip(",")

    with ExitStack() as stack:
        if url := os.environ.get("PREFECT_API_URL") or _running_ui():
            ours = {"PREFECT_API_URL": url}
        else:
            port, password = _free_port(), f"pfm:{secrets.token_hex(16)}"
            settings = {
                "PREFECT__SERVER_EPHEMERAL": "1",  # without the UI and the scheduler
                "PREFECT__SERVER_FINAL": "1",
                "PREFECT_SERVER_API_AUTH_STRING": password,
                "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
            }
            stack.enter_context(_server(port, settings, None, lambda: __import__("prefect.flow_engine")))
            ours = {"PREFECT_API_URL": f"http://{_LOOPBACK}:{port}/api", "PREFECT_API_AUTH_STRING": password}

        import prefect.settings
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        updates = {getattr(prefect.settings, name): value for name, value in ours.items()}
        stack.enter_context(prefect.settings.temporary_settings(updates))
        for worker in (EventsWorker, APILogWorker):  # or they would go on calling a server that has stopped
            stack.callback(worker.drain_all, timeout=5)
        yield


@contextmanager
def awaiting_task_runs(states: Mapping[str, object]) -> Iterator[None]:
    """Task runs reach the database a moment late. Wait for the current flow's, before its server stops."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
    from prefect.runtime import flow_run

    ours = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run.id]))
    try:
        yield
    finally:
        deadline = time.monotonic() + 10
        with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            while time.monotonic() < deadline:
                runs = client.read_task_runs(flow_run_filter=ours)
                if len(runs) >= len(states) and all(run.state and run.state.is_final() for run in runs):
                    break
                time.sleep(0.1)

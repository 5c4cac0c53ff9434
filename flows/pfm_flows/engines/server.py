"""The Prefect server: the user's own, the one behind `pfm ui`, or one that lasts for a run."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import filelock
import httpx

from pfm_core import storage
from pfm_core.errors import Failure, Mistake
from pfm_core.redaction import redacted
from pfm_flows.engines.reaper import MARK, deaf_to_sigterm, reaped

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 180
_SILENT = {
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "DO_NOT_TRACK": "1",
}


_connected = ContextVar("connected", default=False)


def _home() -> Path:
    """Holds the database that all of a user's runs share."""
    home = Path(os.environ.setdefault("PREFECT_HOME", str(storage.cache_folder() / "prefect")))
    home.mkdir(parents=True, exist_ok=True)
    return home


def password_file() -> Path:
    return _home() / "password"


def password() -> str:
    """Of this user's servers. A browser sends it only from the UI's own pages, so no other page can start a run."""
    with filelock.FileLock(_home() / "password.lock"):
        password_file().touch(0o600)
        if not password_file().read_text().strip():
            password_file().write_text(f"pfm:{secrets.token_hex(16)}")
        return password_file().read_text().strip()


def teams_url() -> str | None:
    return os.environ.get("PREFECT_API_URL") or None


def check_teams_server() -> bool:
    """Raises if it cannot be used. Returns whether it asks for a password."""
    from prefect import get_client

    url = str(teams_url())
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
        return not httpx.post(f"{url.rstrip('/')}/flows/count").is_success
    except httpx.HTTPStatusError as error:
        hint = " Set its password in PREFECT_API_AUTH_STRING." if error.response.status_code == 401 else ""
        raise Mistake(f"The Prefect server at {url} answers {error.response.reason_phrase}.{hint}") from None
    except httpx.HTTPError as error:
        raise Failure(f"The Prefect server in PREFECT_API_URL, {url}, is out of reach: {error}") from None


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
        environment["PREFECT_SERVER_API_AUTH_STRING"] = environment["PREFECT_API_AUTH_STRING"] = password()
        environment["PREFECT_API_URL"] = f"{origin}/api"
        with filelock.FileLock(home / "start.lock"):  # two servers must not migrate the database at once
            # In a session of its own it outlives Ctrl-C, and so can record it.
            with deaf_to_sigterm():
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
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):  # then it is reaped
        process.wait(5)


@contextmanager
def _ui(port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Runs that start within the block use this server."""
    try:
        _free_port(port)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise Mistake(f"Cannot serve on port {port}: {cause}. Choose another with --port.") from None
    settings = {"PREFECT_SERVER_UI_ENABLED": "true", "PREFECT_SERVER_UI_API_URL": "/api"}
    with (_home() / "ui.log").open("wb") as log, _server(port, settings, log, list) as process:
        storage.write_json(str(address := _home() / "ui.json"), f"http://{_LOOPBACK}:{port}/api")
        try:
            yield process
        finally:
            address.unlink(missing_ok=True)


def serve_ui(port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until interrupted."""
    with suppress(KeyboardInterrupt), _ui(port) as process:
        on_ready(f"http://{_LOOPBACK}:{port}")
        process.wait()
        raise Failure(f"The Prefect server stopped. The details are in {_home() / 'ui.log'}.")


def prepare_client() -> None:
    """Prefect reads these as it is imported."""
    _home()
    for name, value in _SILENT.items():
        os.environ.setdefault(name, value)
    bypass = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if _LOOPBACK not in bypass.split(",") and bypass != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{bypass},{_LOOPBACK}".lstrip(",")


@contextmanager
def connection() -> Iterator[bool]:
    """Within the block, flows report to a server. Tells whether that one ends with the block."""
    if _connected.get():
        yield False
        return
    prepare_client()
    with ExitStack() as stack:
        if is_brief := not (url := teams_url() or _running_ui()):
            settings = {
                "PREFECT__SERVER_EPHEMERAL": "1",  # without the UI and the scheduler
                "PREFECT__SERVER_FINAL": "1",
                "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
            }
            stack.enter_context(
                _server(port := _free_port(), settings, None, lambda: __import__("prefect.flow_engine"))
            )
            url = f"http://{_LOOPBACK}:{port}/api"

        from prefect import settings as names
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        ours: dict[Any, Any] = {names.PREFECT_API_URL: url}
        ours |= {} if teams_url() else {names.PREFECT_API_AUTH_STRING: password()}
        stack.enter_context(names.temporary_settings(ours))
        if teams_url():
            check_teams_server()
        for worker in (EventsWorker, APILogWorker):  # or they would go on calling a server that has stopped
            stack.callback(worker.drain_all, timeout=5)
        stack.callback(_connected.reset, _connected.set(True))
        yield is_brief


@contextmanager
def lasting_connection(port: int) -> Iterator[str]:
    """The same, to a server that has a scheduler and a UI. Gives its address."""
    with ExitStack() as stack:
        if not (teams_url() or _running_ui()):
            stack.enter_context(_ui(port))
        stack.enter_context(connection())
        yield redacted(str(teams_url() or _running_ui())).rstrip("/").removesuffix("/api")


@contextmanager
def awaiting_task_runs(states: Mapping[str, object] | None) -> Iterator[None]:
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
            while states and time.monotonic() < deadline:
                runs = client.read_task_runs(flow_run_filter=ours)
                if len(runs) >= len(states) and all(run.state and run.state.is_final() for run in runs):
                    break
                time.sleep(0.1)

"""Check what runs depend on: versions, GPUs, storage, Prefect and the cluster."""

import os
import platform
import shutil
import uuid
from collections.abc import Callable, Iterator
from importlib import metadata

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_core.files import find_files
from pfm_core.redaction import redacted
from pfm_core.training.hardware import Hardware
from pfm_flows.engines import server
from pfm_flows.engines.cluster import Cluster
from pfm_flows.recipe import Recipe
from pfm_flows.summary import size

_SHOWN = ("pfm", "torch", "deepspeed", "ray", "prefect")
_ROOM = 10e9  # bytes


class Doubt(Failure):
    """Runs will work, but something deserves a look."""


def examine(recipe: Recipe | None) -> list[dict[str, str]]:
    """For each check: its name, `ok`, `warning` or `failed`, and what was found."""
    findings = []
    for name, check in _checks(recipe):
        try:
            state, detail = "ok", check()
        except Exception as error:
            state, detail = "warning" if isinstance(error, Doubt) else "failed", str(error) or repr(error)
        findings.append({"check": name, "state": state, "detail": redacted(detail)})
    return findings


def _checks(recipe: Recipe | None) -> Iterator[tuple[str, Callable[[], str]]]:
    yield from (("versions", _versions), ("hardware", _hardware), ("compiler", _compiler), ("prefect", _prefect))
    if recipe:
        yield "workspace", lambda: _workspace(recipe.workspace)
        for name, source in recipe.sources.items():
            yield f"sources.{name}", lambda path=source.path: _source(path)  # type: ignore[misc]
        yield "cluster", lambda: _cluster(recipe)


def _installed() -> str:
    return ", ".join([f"Python {platform.python_version()}", *(f"{name} {metadata.version(name)}" for name in _SHOWN)])


def _versions() -> str:
    from packaging.requirements import Requirement

    for needed in map(Requirement, metadata.requires("pfm") or ()):
        applies = not needed.marker or needed.marker.evaluate({"extra": ""})
        if applies and not needed.specifier.contains(found := metadata.version(needed.name), prereleases=True):
            raise Failure(f"{needed.name} {found} is installed, and pfm needs {needed.specifier}.")
    return _installed()


def _hardware() -> str:
    import torch

    hardware = Hardware.here()
    if not hardware.gpus:
        if shutil.which("nvidia-smi"):
            raise Doubt(f"NVIDIA's driver is installed, but torch {torch.__version__} sees no GPU.")
        return f"{hardware.cores} cores and no GPU"
    for index in range(hardware.gpus):
        torch.ones(8, device=f"cuda:{index}").sum().item()  # fails if torch was not built for it
    return (
        f"{hardware.cores} cores and {hardware.gpus} x {torch.cuda.get_device_name()}, with CUDA {torch.version.cuda}"
    )


def _compiler() -> str:
    if compiler := shutil.which(os.environ.get("CXX", "g++")):
        return compiler
    raise Doubt("There is no g++, so training runs without torch.compile, and slower.")


def _prefect() -> str:
    if not (url := server.teams_url()):
        return "pfm starts a server of its own"
    server.prepare_client()
    if not server.check_teams_server():
        raise (Doubt if _is_loopback(url) else Failure)(
            f"{url} asks for no password, and whoever reaches it can run code on its workers. "
            "Set PREFECT_SERVER_API_AUTH_STRING there."
        )
    return f"{url}, with a password"


def _is_loopback(address: str) -> bool:
    return address.rpartition("://")[2].startswith(("127.", "localhost", "[::1]"))


def _workspace(root: str) -> str:
    storage.write(probe := f"{root}/.probe-{uuid.uuid4().hex}", content := os.urandom(64))
    try:
        if storage.read(probe) != content:
            raise Failure(f"{root} does not give back what was written.")
    finally:
        storage.remove(probe)
    if not storage.is_local(root):
        return f"{root} can be written and read"
    if (free := shutil.disk_usage(root).free) < _ROOM:
        raise Doubt(f"{root} has only {size(free)} free.")
    return f"{root} has {size(free)} free"


def _source(path: str) -> str:
    files = find_files(path)
    with storage.open_file(files[0].url) as first:
        first.read(1)
    return f"{len(files):,} files, {size(sum(file.size for file in files))}"


def _cluster(recipe: Recipe) -> str:
    with Cluster(recipe.cluster.address, recipe.workspace) as cluster:
        if not cluster.is_outside:
            return "pfm starts Ray on this machine"
        for node, theirs in cluster.on_each_node(_installed).items():
            if theirs != _installed():
                raise Failure(f"The node {node} has {theirs}, unlike this machine.")
        resources, nodes = cluster.resources(), cluster.connect().nodes()
    found = (
        f"{len(resources.cpus)} nodes with {sum(resources.cpus.values())} CPUs and {sum(resources.gpus.values())} GPUs"
    )
    if os.environ.get("RAY_AUTH_MODE", "token").lower() != "token":  # we could join, so it is the cluster's mode too
        raise (Doubt if all(_is_loopback(node["NodeManagerAddress"]) for node in nodes) else Failure)(
            f"The cluster ({found}) asks for no token, and whoever reaches it can run code on it. "
            "Set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN on all nodes."
        )
    return f"{found}, with a token; all reach the workspace"

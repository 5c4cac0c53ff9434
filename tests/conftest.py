import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import redirect_stderr
from pathlib import Path

import pytest
from hypothesis import settings

# Set before anything reads them: tests leave the user's caches alone, and talk only to loopback.
_CACHE = tempfile.TemporaryDirectory(prefix="pfm-tests-")
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"))
os.environ |= {"XDG_CACHE_HOME": _CACHE.name, "PREFECT_HOME": f"{_CACHE.name}/prefect", "HF_HUB_OFFLINE": "1"}
os.environ.pop("PREFECT_API_URL", None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["PATH"] += f"{os.pathsep}{Path(__file__).parents[1] / '.services/bin'}"
os.environ["OMP_NUM_THREADS"] = "1"  # on tiny tensors and a busy machine, threads only wait for each other
# For the processes that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))

with redirect_stderr(sys.__stderr__):  # or absl closes pytest's stream when Prefect sets up logging
    import absl.logging  # noqa: F401

settings.register_profile("pfm", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("pfm")


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("PFM_TEST_DATA")):
        pytest.skip("PFM_TEST_DATA names no folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tokenizer():
    from pfm_tokenizers import train_tokenizer
    from samples import stories

    return train_tokenizer(stories(200), 400)


@pytest.fixture(scope="session")
def ui():
    """A `pfm ui`, which every run in these tests then reports to."""
    from services import UI, free_port

    port = free_port()
    command = [sys.executable, "-m", "pfm_flows", "ui", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"http://127.0.0.1:{port}" in process.stdout.readline()
            yield UI(f"http://127.0.0.1:{port}", Path(os.environ["PREFECT_HOME"], "password").read_text())
        finally:
            process.terminate()


@pytest.fixture(scope="session")
def engines(ui):
    """One Ray and one Prefect server for all runs made in this process."""
    from pfm_flows.engines.cluster import embedded_ray

    with embedded_ray():
        yield


@pytest.fixture(scope="session")
def isolate():
    """The start of a command that runs in a network namespace of its own."""
    command = ["unshare", "--map-root-user", "--net"]
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*command, "true"]).returncode:
        pytest.skip("cannot make a network namespace")
    return command


@pytest.fixture
def page():
    """In a browser in which no name resolves, so that it reaches nothing but our servers."""
    from playwright.sync_api import sync_playwright

    from services import program

    arguments = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=arguments)
        yield browser.new_page(viewport={"width": 1280, "height": 900})


@pytest.fixture
def environment(tmp_path):
    """A new user's: no settings for Ray or Prefect, and an empty home. `RUN` marks the processes."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PREFECT_", "XDG_"))}
    for name in ("DO_NOT_TRACK", "GLOO_SOCKET_IFNAME", "no_proxy", "NO_PROXY", "HF_HUB_OFFLINE"):
        inherited.pop(name, None)
    (tmp_path / "home").mkdir()
    return inherited | {"HOME": str(tmp_path / "home"), "RUN": uuid.uuid4().hex}

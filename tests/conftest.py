import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Set before anything reads them: tests leave the user's caches alone, and talk only to loopback.
_CACHE = tempfile.TemporaryDirectory(prefix="pfm-tests-")
os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "huggingface"))
os.environ |= {"XDG_CACHE_HOME": _CACHE.name, "PREFECT_HOME": f"{_CACHE.name}/prefect", "HF_HUB_OFFLINE": "1"}
os.environ.pop("PREFECT_API_URL", None)
os.environ["OMP_NUM_THREADS"] = "1"  # on tiny tensors and a busy machine, threads only wait for each other
os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # for the processes that tests start

settings.register_profile("pfm", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("pfm")


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("PFM_TEST_DATA")):
        pytest.skip("PFM_TEST_DATA names no folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tokenizer():
    from pfm_tokenizers import train_bpe
    from samples import stories

    return train_bpe(stories(200), 400)


@pytest.fixture(scope="session")
def ui():
    """The address of a `pfm ui`, which every run in these tests then reports to."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "pfm_flows", "ui", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert f"http://127.0.0.1:{port}" in process.stdout.readline()
            yield f"http://127.0.0.1:{port}"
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

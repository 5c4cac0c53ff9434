"""Real servers for tests to start, and clients for them."""

import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

from samples import wait_for

S3_KEY, S3_SECRET = "pfm-test-key", "an-s3-secret-that-must-not-leak"


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed; see `make services`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listens(host, port):
    with suppress(OSError), socket.create_connection((host, port), 1):
        return True


def kill_tree(process):
    with suppress(psutil.Error):
        for each in [root := psutil.Process(process.pid), *root.children(recursive=True)]:
            with suppress(psutil.Error):
                each.kill()
    process.wait()


@contextmanager
def running(command, log, **options):
    with open(log, "ab") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        kill_tree(process)


@contextmanager
def s3(folder, host):
    """SeaweedFS with the bucket `pfm`, on ports that are free in a new network namespace. Sets the environment."""
    import s3fs

    folder.mkdir(exist_ok=True)
    user = {"name": "pfm", "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    os.environ |= {"AWS_ACCESS_KEY_ID": S3_KEY, "AWS_SECRET_ACCESS_KEY": S3_SECRET}
    os.environ |= {"AWS_ENDPOINT_URL": f"http://{host}:8333", "AWS_DEFAULT_REGION": "us-east-1"}
    command = [program("weed"), "server", f"-dir={folder}", f"-ip={host}", "-s3", f"-s3.config={folder}/s3.json"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-master.raftHashicorp"]
    with running(command, folder / "log", cwd=folder) as process:
        wait_for(lambda: listens(host, 8333))
        system = s3fs.S3FileSystem(skip_instance_cache=True)

        def works():
            with suppress(OSError):
                system.makedirs("pfm", exist_ok=True)
                return system.pipe_file("pfm/ready", b"yes" * 1000)

        wait_for(works)
        yield process


@contextmanager
def postgres(folder):
    """Gives its URL. It refuses to run as root, so it gets a user namespace."""
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    create = [*as_user, program("initdb"), "--username=prefect", "--auth=trust", "--no-sync", "-E", "UTF8", folder]
    subprocess.run(create, check=True, capture_output=True)
    with running([*as_user, program("postgres"), "-D", folder, "-k", "", "-F"], folder / "log"):
        wait_for(lambda: not subprocess.run([program("pg_isready"), "-q", "-h", "127.0.0.1"]).returncode)
        yield "postgresql+asyncpg://prefect@127.0.0.1/postgres"


@contextmanager
def web_server(files=None):
    """Serves `files` by their path and query. Gives its URL, and the list of what is posted to it."""
    posted = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200 if self.path in files else 404)
            self.send_header("Content-Length", str(len(files.get(self.path, b""))))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

        def do_POST(self):
            posted.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", posted
        server.shutdown()


@dataclass
class UI:
    """A Prefect server, as its web pages use it."""

    url: str
    password: str

    def call(self, path, body=None):
        options = {"auth": tuple(self.password.split(":")), "trust_env": False, "timeout": 60}
        response = httpx.request("GET" if body is None else "POST", f"{self.url}/api/{path}", json=body, **options)
        return response.raise_for_status().json() if response.content else None

    def runs(self, recipe):
        """Those that have begun, oldest first."""
        found = self.call("flow_runs/filter", {"flows": {"name": {"any_": [recipe]}}, "sort": "START_TIME_ASC"})
        return [run for run in found if run["start_time"]]

    def tasks(self, run):
        return self.call(
            "task_runs/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}, "sort": "EXPECTED_START_TIME_ASC"}
        )

    def artifacts(self, run):
        return {
            each["key"]: each for each in self.call("artifacts/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})
        }

    def log(self, run):
        lines = self.call("logs/filter", {"logs": {"flow_run_id": {"any_": [run["id"]]}}})
        return "\n".join(line["message"] for line in lines)

    def deployment(self, name):
        return self.call(f"deployments/name/{name}")

    def start(self, deployment, **parameters):
        return self.call(f"deployments/{self.deployment(deployment)['id']}/create_flow_run", {"parameters": parameters})

    def cancel(self, run):
        self.call(f"flow_runs/{run['id']}/set_state", {"state": {"type": "CANCELLING", "name": "Cancelling"}})

    def ending(self, run, seconds=300):
        def state():
            return self.call(f"flow_runs/{run['id']}")["state"]

        wait_for(lambda: state()["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED"), seconds, pause=0.5)
        return state()

    def open(self, page, path):
        page.goto(self.url + path)
        page.locator("input[type=password]").fill(self.password)
        page.keyboard.press("Enter")
        page.wait_for_url(lambda url: "login" not in url)

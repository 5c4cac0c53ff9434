"""A team's set-up, in network namespaces. Importing scripts must run in a new one, with mounts of its own.

This namespace is the first machine: S3, PostgreSQL, Prefect, a Prefect worker and Ray's head. A second holds another
Ray node, which sees none of the first one's folders.
"""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

import services
from samples import wait_for

FIRST, SECOND = "10.77.0.1", "10.77.0.2"
PASSWORD, TOKEN = "team:a-prefect-password", "a-ray-token-that-must-not-leak"
BIN = Path(sys.executable).parent


def shell(command):
    subprocess.run(command, shell=True, check=True)


def network():
    shell(f"ip link set lo up && ip link add name lan type bridge && ip address add {FIRST}/24 dev lan")
    shell("ip link set lan up")


@contextmanager
def second_machine(folder, log):
    """Gives the start of a command that runs there."""
    with services.running(["unshare", "--net", "--mount", "sleep", "infinity"], log) as holder:
        wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        there = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--wd=/"]
        wait_for(lambda: Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        shell(f"ip link add name cable master lan up type veth peer name lan netns {holder.pid}")
        inside = f"ip link set lo up && ip address add {SECOND}/24 dev lan && ip link set lan up"
        subprocess.run(
            [*there, "sh", "-c", f"{inside} && mount -t tmpfs own {folder} && mount -t tmpfs own /tmp/ray"], check=True
        )
        yield there


def node(address):
    return [
        BIN / "ray",
        "start",
        "--block",
        "--num-cpus=1",
        f"--node-ip-address={address}",
        "--object-store-memory=200000000",
    ]


def alive_nodes():
    script = "import ray; ray.init('auto'); print(sum(node['Alive'] for node in ray.nodes()))"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.strip()[-1:]


@contextmanager
def team(folder):
    """Gives the Prefect UI, the second node's process, and the start of a command that runs on its machine."""
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN, "RAY_USAGE_STATS_ENABLED": "0"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lan", "PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
    os.environ |= {"PREFECT_API_URL": f"http://{FIRST}:4200/api", "PREFECT_API_AUTH_STRING": PASSWORD}
    os.environ |= {"PREFECT_WORKER_QUERY_SECONDS": "1", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    Path(os.environ["HOME"], "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is in
    network()
    shell("mkdir -p /tmp/ray && mount -t tmpfs own /tmp/ray")
    with ExitStack() as stack:

        def start(name, command, **options):
            return stack.enter_context(services.running(command, folder / f"{name}.log", **options))

        there = stack.enter_context(second_machine(folder, folder / "second.log"))
        database = stack.enter_context(services.postgres(folder / "postgres"))
        settings = {"PREFECT_SERVER_DATABASE_CONNECTION_URL": database, "PREFECT_SERVER_API_AUTH_STRING": PASSWORD}
        settings["PREFECT_SERVER_SERVICES_SCHEDULER_MIN_RUNS"] = "5"  # weeks
        start("prefect", [BIN / "prefect", "server", "start", "--host", FIRST, "--no-ui"], env=os.environ | settings)
        stack.enter_context(services.s3(folder / "s3", FIRST))
        start("head", [*node(FIRST), "--head", "--include-dashboard=false"])
        wait_for(lambda: services.listens(FIRST, 6379))
        second = start("node", [*there, *node(SECOND), f"--address={FIRST}:6379"])
        wait_for(lambda: services.listens(FIRST, 4200))
        start("worker", [BIN / "prefect", "worker", "start", "--pool", "team", "--type", "process"])
        ui = services.UI(f"http://{FIRST}:4200", PASSWORD)
        wait_for(lambda: ui.call("work_pools/count", {}) and alive_nodes() == "2", pause=1)
        assert httpx.post(f"{ui.url}/api/flows/count", trust_env=False).status_code == 401
        yield ui, second, there

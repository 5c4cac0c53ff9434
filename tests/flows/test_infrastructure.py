"""Real object stores, databases and clusters, and the files in `infra/`."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import yaml

from pfm_core import storage
from pfm_core.errors import Failure
from pfm_flows import leases
from pfm_flows.workspace import Workspace
from services import program

INFRA = Path(__file__).parents[2] / "infra"


@pytest.fixture
def play(isolate, environment):
    """Run a script beside this file in namespaces of its own, whose processes all end with it."""

    def run(script, *arguments):
        command = [*isolate, "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        command += [sys.executable, "-P", Path(__file__).with_name(script), *arguments]
        assert subprocess.run(command, env=environment, timeout=900).returncode == 0

    return run


@pytest.mark.slow
@pytest.mark.lengthy
def test_a_month_of_operation(play, tmp_path):
    program("weed"), program("postgres")
    play("month.py", tmp_path)


@pytest.mark.slow
def test_a_full_disk_loses_no_finished_work(play, tmp_path):
    play("outages.py", "disk", tmp_path)


@pytest.mark.slow
@pytest.mark.lengthy
def test_an_s3_outage_loses_no_finished_work_and_two_runs_then_share_the_rest(play, tmp_path):
    program("weed")
    play("outages.py", "s3", tmp_path)


@pytest.fixture
def remote(monkeypatch, tmp_path):
    monkeypatch.setattr(leases, "_BEAT_SECONDS", 0.1)
    monkeypatch.setattr(leases, "_DEAD_SECONDS", 1)
    return Workspace(f"memory://{tmp_path.name}")


def test_a_lease_on_a_store_has_one_holder_at_a_time(remote):
    inside, crowds = [], []

    def hold():
        with leases.lease(remote, "a", lambda: None) as check:
            inside.append(1)
            time.sleep(1.2)  # longer than a dead one lasts
            crowds.append(len(inside))
            check()
            inside.pop()

    for thread in (threads := [threading.Thread(target=hold) for _ in range(3)]):
        thread.start()
    for thread in threads:
        thread.join()
    assert crowds == [1, 1, 1]


def test_a_dead_lease_is_taken_and_a_lost_one_is_noticed(remote):
    storage.write_json(f"{remote.root}/leases/a/dead", 7)
    with leases.lease(remote, "a", leases.give_up) as check:
        with pytest.raises(leases.Taken), leases.lease(remote, "a", leases.give_up):
            pass
        storage.write_json(f"{remote.root}/leases/a/usurper", 0)
        with pytest.raises(Failure, match="took over"):
            check()


def test_compose_needs_its_secrets_and_publishes_only_prefect_on_loopback():
    secrets = {"RAY_AUTH_TOKEN": "t", "POSTGRES_PASSWORD": "p", "PREFECT_API_AUTH_STRING": "u:p"}

    def resolved(given):
        command = [program("docker-compose"), "--file", INFRA / "compose.yaml", "config", "--format", "json"]
        return subprocess.run(command, env={"PATH": os.environ["PATH"], **given}, capture_output=True, text=True)

    for missing in secrets:
        assert missing in resolved({**secrets, missing: ""}).stderr
    services = json.loads(resolved(secrets).stdout)["services"]
    ports = [(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", ())]
    assert ports == [("prefect", "127.0.0.1")]
    assert [name for name, each in services.items() if "training" in each["networks"]] == ["ray", "worker"]
    assert "ENV RAY_AUTH_MODE=token" in (INFRA / "Dockerfile").read_text()


def test_the_kubernetes_manifests_are_valid_and_closed():
    import kubernetes_validate
    import ray

    cluster, policy = yaml.safe_load_all((INFRA / "kuberay.yaml").read_text())
    kubernetes_validate.validate(policy, "1.33", strict=True)
    assert cluster["spec"]["rayVersion"] == ray.__version__
    for group in [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]:
        kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", **group["template"]}, "1.33", strict=True)
        assert {"matchLabels": group["template"]["metadata"]["labels"]} == policy["spec"]["podSelector"]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": policy["spec"]["podSelector"]}]}]


def test_the_slurm_script_is_sound():
    assert subprocess.run([program("shellcheck"), INFRA / "slurm.sh"]).returncode == 0

"""Run a recipe on a Ray node of one CPU, while a second node joins and is lost. Prints the pretraining's report."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

import pfm_flows
from pfm_flows.engines.cluster import embedded_ray
from samples import logged_steps, wait_for


def lend_a_node(recipe, address):
    wait_for(lambda: logged_steps(recipe) > 20)
    command = [Path(sys.executable).with_name("ray"), "start", "--address", address, "--num-cpus", "1", "--block"]
    several = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    node = psutil.Popen([*command, "--node-ip-address", "127.0.0.1"], env=several, stdout=sys.stderr)
    try:
        wait_for(lambda: len(list(recipe.parent.glob("workspace/pretrain/*/checkpoints/*-of-2"))) > 1, 100)
    finally:
        for process in [node, *node.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


os.environ |= {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}', "GLOO_SOCKET_IFNAME": "lo"}
with embedded_ray(), ThreadPoolExecutor() as thread:
    import ray

    recipe = Path(sys.argv[1])
    lending = thread.submit(lend_a_node, recipe, ray.get_runtime_context().gcs_address)
    overrides = {"pretrain.workers": {"min": 1, "max": 2}, "pretrain.tokens": 3000 * 256}
    report = pfm_flows.run(recipe, overrides=overrides)["stages"]["pretrain"]
    lending.result()
print(json.dumps(report))

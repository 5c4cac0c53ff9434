"""Run a command in this new network namespace, and record how it tries to reach, or be reached from, outside.

Usage: recorder.py REPORT COMMAND...
The namespace holds only loopback. What honours the proxy variables arrives at our socket, and the kernel
counts each attempt that doesn't, name lookups included, as having no route.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil


def unrouted():
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def record(proxy, requests):
    while True:
        with proxy.accept()[0] as connection:
            requests.append(connection.recv(200).decode(errors="replace"))


# A control for the count: until loopback is up, there is no route even to it.
socket.socket().connect_ex(("127.0.0.1", 9))
control = {"unrouted": unrouted() > 0}
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
proxy, requests = socket.create_server(("127.0.0.1", 0)), []
threading.Thread(target=record, args=(proxy, requests), daemon=True).start()
for name in ("http_proxy", "https_proxy", "all_proxy", "grpc_proxy"):
    os.environ[name] = os.environ[name.upper()] = f"http://127.0.0.1:{proxy.getsockname()[1]}"

# And one for the proxy.
subprocess.run(
    [sys.executable, "-c", "import urllib.request as u; u.urlopen('http://127.0.0.1:9')"], capture_output=True
)
control["requests"] = len(requests)
requests.clear()

before, listening = unrouted(), set()
command = subprocess.Popen(sys.argv[2:])
while command.poll() is None:
    listening |= {tuple(each.laddr) for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
    time.sleep(0.3)
report = {"control": control, "requests": requests, "unrouted": unrouted() - before, "listening": sorted(listening)}
Path(sys.argv[1]).write_text(json.dumps(report))
sys.exit(command.returncode)

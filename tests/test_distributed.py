"""examples/distributed.py on one device, on four, and in two processes that talk over loopback."""

import contextlib
import ipaddress
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[1] / "examples" / "distributed.py"


def is_loopback(ip):
    address = ipaddress.ip_address(ip)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def run(commands, devices):
    """Each process's losses and undo decisions, and every address that any of their sockets had."""
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "JAX_ENABLE_X64": "1"}
    env["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # Twenty steps are nearly all compilation.
    addresses, deadline = set(), time.monotonic() + 300
    with contextlib.ExitStack() as stack:
        children = []
        for options in commands:
            command = [sys.executable, EXAMPLE, "--steps", "20", *options]
            children.append(
                stack.enter_context(
                    subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
                )
            )
            stack.callback(children[-1].kill)
        while running := [child for child in children if child.poll() is None]:
            assert time.monotonic() < deadline
            for child in running:
                with contextlib.suppress(psutil.Error):
                    for connection in psutil.Process(child.pid).net_connections():
                        addresses |= {end for end in (connection.laddr, connection.raddr) if end}
            time.sleep(0.1)
        assert [child.returncode for child in children] == [0] * len(children)
        steps = [re.findall(r"loss (\S+)( undone)?", child.stdout.read()) for child in children]
    return [([float(v) for v, _ in rows], [bool(u) for _, u in rows]) for rows in steps], addresses


@pytest.fixture(scope="module")
def one_device():
    [(losses, undone)], _ = run([[]], 1)
    assert len(losses) == 40 and any(undone)
    return losses, undone


def test_several_devices(one_device):
    [(losses, undone)], _ = run([[]], 4)
    np.testing.assert_allclose(losses, one_device[0], rtol=1e-5)
    assert undone == one_device[1]


def test_two_processes(one_device):
    # Gloo listens on whatever the host name resolves to, and JAX has no option to change that.
    if not all(is_loopback(info[4][0]) for info in socket.getaddrinfo(socket.gethostname(), None)):
        pytest.skip("the host name does not resolve to loopback, so Gloo would listen elsewhere")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = ["--coordinator", f"127.0.0.1:{port}", "--processes", "2", "--process-id"]
    (first, second), addresses = run([[*shared, "0"], [*shared, "1"]], 1)
    assert first == second
    np.testing.assert_allclose(first[0], one_device[0], rtol=1e-5)
    assert first[1] == one_device[1]
    assert len(addresses) > 3 and all(is_loopback(address.ip) for address in addresses)

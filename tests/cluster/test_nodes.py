"""The nodes are as far apart as the other tests take them to be, and leave nothing behind."""

import subprocess
import sys
from pathlib import Path

import pytest
from driving import HERE, PIPES, read_until

from support import is_running, wait_until

SERVE = "import tensord; store = tensord.launch(); print('at', store.socket, flush=True); input()"
HOLD = """
import time, nodes
with nodes.cluster() as made:
    made[0].run("sh", "-c", "setsid sleep 1000 >/dev/null 2>&1 &")
    print("pids", *(node.pid for node in made), flush=True)
    time.sleep(1000)
"""


def test_the_only_route_is_to_the_other_nodes(nodes):
    for node in nodes:
        (route,) = node.run("ip", "route").splitlines()
        assert route.startswith("10.213.0.0/24 dev eth0")
        assert "default" not in node.run("ip", "-6", "route")


def test_a_node_cannot_use_the_socket_of_another(nodes):
    socket = read_until(nodes[0].start(sys.executable, "-c", SERVE, **PIPES), "at").split()[-1]
    connect = sys.executable, "-c", f"import tensord; tensord.connect({socket!r})"
    nodes[0].run(*connect)
    with pytest.raises(RuntimeError, match="no daemon answers"):
        nodes[1].run(*connect)


def descendants(pid):
    children = [
        int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    ]
    return [pid, *(below for child in children for below in descendants(child))]


def test_nothing_outlives_a_harness_that_is_killed():
    with subprocess.Popen([sys.executable, "-c", HOLD], cwd=HERE, text=True, **PIPES) as harness:
        read_until(harness, "pids")
        started = descendants(harness.pid)
        harness.kill()
    assert len(started) == 11  # the harness, three for each node and the switch, and the stray
    wait_until(lambda: not any(map(is_running, started)))

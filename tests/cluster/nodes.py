"""Machines made of namespaces, joined by a switch that leads nowhere else.

Each has its own network, process ids, host name and /dev/shm, which is also its temporary folder.
So no node can open another's socket, and nothing in one can reach outside. Its first process waits
for the end of a pipe from here, and takes all others with it: however this one ends, nothing stays.
"""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

ADDRESS = "10.213.0.{}"
HOSTS = "127.0.0.1 localhost\n" + "".join(f"{ADDRESS.format(n + 1)} node{n}\n" for n in range(8))
PRIVATE = "/dev/shm"
RAY_PORT = 6379
# The shell reaps orphans while it waits, as the first process must.
BOOT = f"""
mount -t tmpfs tmpfs {PRIVATE} && printf %s "$1" >{PRIVATE}/hosts &&
mount --bind {PRIVATE}/hosts /etc/hosts && echo "$0" >/proc/sys/kernel/hostname &&
{{ [ ! -e /etc/resolv.conf ] || mount --bind /dev/null /etc/resolv.conf; }} &&
ip link set lo up && echo ready && cat >/dev/null; exit
"""
ENVIRONMENT = {
    "TMPDIR": PRIVATE,
    "HOME": PRIVATE,
    "GLOO_SOCKET_IFNAME": "eth0",
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # it would warn that no name server answers
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # which a cluster's members must share
    "RAY_ADDRESS": f"{ADDRESS.format(1)}:{RAY_PORT}",
    "RAY_memory_monitor_refresh_ms": "0",  # it would go by the whole machine's memory
    "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"]),
}


class Node:
    def __init__(self, name):
        self.name = name
        spaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--mount-proc"]
        self._holder = subprocess.Popen(
            ["unshare", *spaces, "--kill-child", "sh", "-c", BOOT, name, HOSTS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | ENVIRONMENT,
            start_new_session=True,
        )
        self._started = []
        if not self._holder.stdout.readline():
            raise RuntimeError("cannot make namespaces; that needs root, or user namespaces")
        self.pid = int(
            Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text()
        )

    def start(self, *command, env=(), **popen):
        spaces = ["--net", "--mount", "--uts", "--ipc", "--pid"]
        enter = ["nsenter", f"--target={self.pid}", *spaces, f"--wd={os.getcwd()}"]
        outside = {key: value for key, value in os.environ.items() if key != "TENSORD_SOCKET"}
        process = subprocess.Popen(
            [*enter, *map(str, command)], env=outside | ENVIRONMENT | dict(env), text=True, **popen
        )
        self._started.append(process)
        return process

    def run(self, *command, **options):
        process = self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        output, _ = process.communicate()
        if process.returncode:
            raise RuntimeError(f"{command} failed on {self.name}:\n{output}")
        return output

    def unplug(self):
        """From now on the others hear nothing from it, not even that a connection has closed."""
        self.run("ip", "link", "set", "eth0", "down")

    def plug_in(self):
        self.run("ip", "link", "set", "eth0", "up")

    def bytes_received(self):
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        return next(int(line.split(":")[1].split()[0]) for line in lines if "eth0:" in line)

    def kill(self):
        """Once its first process has ended, the kernel sends all others SIGKILL."""
        self._holder.stdin.close()
        for process in [*self._started, self._holder]:
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                pipe.close()


@contextmanager
def cluster(count=2):
    with ExitStack() as stack:
        switch = Node("switch")
        stack.callback(switch.kill)
        switch.run("ip", "link", "add", "name", "switch", "up", "type", "bridge")
        nodes = []
        for number in range(count):
            node = Node(f"node{number}")
            stack.callback(node.kill)
            node.address = ADDRESS.format(number + 1)
            # The node's id means something only out here, so its end of the cable is made here too.
            cable = (
                f"name port{number} netns {switch.pid} type veth peer name eth0 netns {node.pid}"
            )
            subprocess.run(["ip", "link", "add", *cable.split()], check=True, env=ENVIRONMENT)
            switch.run("ip", "link", "set", f"port{number}", "master", "switch", "up")
            node.run("ip", "address", "add", f"{node.address}/24", "dev", "eth0")
            node.plug_in()
            nodes.append(node)
        yield nodes


def torchrun(nodes, ranks, *arguments, port=29500, **popen):
    """Starts the launcher on each node, with that node's number of ranks."""
    return [
        node.start(
            *(sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(nodes)}"),
            *(f"--node-rank={number}", f"--nproc-per-node={count}"),
            *(f"--master-addr={nodes[0].address}", f"--master-port={port}", *arguments),
            **popen,
        )
        for number, (node, count) in enumerate(zip(nodes, ranks, strict=True))
    ]


def start_ray(nodes, env=()):
    """node0 is the head. Each has a resource of its own name, to place work by."""
    for node in nodes:
        head = [
            "--head",
            f"--port={RAY_PORT}",
            "--include-dashboard=false",
            "--disable-usage-stats",
        ]
        node.run(
            *(sys.executable, "-m", "ray.scripts.scripts", "start"),
            *(head if node.name == "node0" else [f"--address={ENVIRONMENT['RAY_ADDRESS']}"]),
            *(f"--node-ip-address={node.address}", f'--resources={{"{node.name}": 100}}'),
            *("--num-cpus=2", "--num-gpus=0", f"--object-store-memory={512 << 20}"),
            env=env,
        )

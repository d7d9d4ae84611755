"""A Ray cluster whose nodes each have their own network, processes and disk.

The test itself moves into a new network namespace, where it is the laptop and hosts the servers.
A bridge joins it to the nodes. No namespace has a route to anywhere else.
"""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import pyarrow as pa
from pyarrow import csv

from tests.support import hot, unavailable, wait_for
from tests.support.forks import STARTING_ENVIRONMENT, start_fork_server
from tests.support.servers import PROGRAMS, S3Server, is_listening, mlflow_server

NETWORK = "10.77.0"
LAPTOP, SERVERS = f"{NETWORK}.1", f"{NETWORK}.2"
CLONE_NEWNET = 0x40000000
# Every node has its disk at /mnt, so a path on one node means nothing on another.
BOOT = """
set -e
mount --bind "$DISK" /mnt && mount --bind /mnt/hosts /etc/hosts && cd /mnt
hostname "$NAME"
until ip link show eth0 >/dev/null 2>&1; do sleep 0.05; done
ip link set lo up && ip address add "$ADDRESS/24" dev eth0 && ip link set eth0 up
ray start "$@" --node-ip-address "$ADDRESS" --object-store-memory 100000000
touch ready
sleep infinity &
wait
"""


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True)


@contextmanager
def no_new_io_threads():
    """A thread keeps the network that it starts in, so later tests' uploads would go astray."""
    threads = pa.io_thread_count()
    pa.set_io_thread_count(1)
    csv.read_csv(pa.BufferReader(b"starts the one thread\n"))
    try:
        yield
    finally:
        pa.set_io_thread_count(threads)


@contextmanager
def own_network():
    libc = ctypes.CDLL(None)
    start_fork_server()  # It outlives the network.
    with no_new_io_threads(), Path("/proc/thread-self/ns/net").open() as before:
        if not shutil.which("ip") or libc.unshare(CLONE_NEWNET):
            unavailable("needs iproute2, and the right to make namespaces")
        try:
            ip("link", "set", "lo", "up")
            # Its address would otherwise change as nodes come and go.
            ip("link", "add", "bridge0", "address", "02:00:00:00:00:01", "type", "bridge")
            for address in (LAPTOP, SERVERS):
                ip("address", "add", f"{address}/24", "dev", "bridge0")
            ip("link", "set", "bridge0", "up")
            yield
        finally:
            assert libc.setns(before.fileno(), CLONE_NEWNET) == 0


class Node:
    def __init__(self, number, folder, environment, options):
        self.address, self.disk = f"{NETWORK}.{number}", folder / f"node{number}"
        self.options = options
        self.disk.mkdir()
        hosts = "".join(f"{NETWORK}.{n} node{n}\n" for n in range(1, 100))
        (self.disk / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
        # Tells Ray's dashboard not to ask cloud metadata addresses where it is running.
        (self.disk / "ray_bootstrap_config.yaml").write_text("{}")
        own = {"DISK": str(self.disk), "NAME": self.disk.name, "ADDRESS": self.address}
        namespaces = ["--net", "--mount", "--uts", "--pid", "--kill-child", "--mount-proc"]
        with (self.disk / "boot.log").open("wb") as log:
            self._process = psutil.Popen(
                ["unshare", *namespaces, "sh", "-c", BOOT, "sh", *options],
                env=environment | own | dict.fromkeys(["HOME", "RAY_TMPDIR", "TMPDIR"], "/mnt"),
                stdout=log,
                stderr=log,
            )
        (self._first,) = wait_for(self._process.children)
        link = f"node{number}"
        ip("link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", self._first.pid)
        ip("link", "set", link, "master", "bridge0", "up")

    @property
    def is_alive(self):
        return self._process.poll() is None

    def ready(self):
        wait_for(lambda: (self.disk / "ready").exists() or not self.is_alive)
        assert self.is_alive, (self.disk / "boot.log").read_text()
        return self

    def enter(self):
        """Put before a command, runs it on this node with the node's environment."""
        variables = [f"{name}={value}" for name, value in self._first.environ().items()]
        return [
            "nsenter",
            "-t",
            str(self._first.pid),
            "-m",
            "-n",
            "-p",
            "-u",
            "-w",
            "env",
            *variables,
        ]

    def processes(self, name):
        found = []
        for process in self._first.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += [process] if name in " ".join(process.cmdline()) else []
        return found

    def kill(self):
        """As a power cut does: the end of its first process ends all the others."""
        with suppress(psutil.NoSuchProcess):
            self._first.kill()
        self._process.wait()


class Lab(ExitStack):
    """S3 and MLflow outlive the cluster."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.nodes, self._numbers = folder, [], count(10)

    def __enter__(self):
        with ExitStack() as starting:
            starting.enter_context(own_network())
            self.s3 = starting.enter_context(S3Server(self.folder, SERVERS))
            self.tracking_uri = starting.enter_context(mlflow_server(self.folder, SERVERS))
            starting.callback(self.delete_cluster)
            self.push(starting.pop_all())
        self.environment = STARTING_ENVIRONMENT | self.s3.environment
        self.environment |= {
            "PATH": f"{PROGRAMS}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled",
            "RAY_worker_niceness": "0",
        }
        return self

    def start_head(self):
        """It takes no worker."""
        self.head = self._start("--head", "--num-cpus=0", "--dashboard-host=0.0.0.0").ready()
        self.address = f"http://{self.head.address}:8265"
        wait_for(lambda: is_listening(self.head.address, 8265))

    def add_node(self, *options):
        return self._start(f"--address={self.head.address}:6379", "--num-cpus=1", *options).ready()

    def resize(self, size):
        """Gives that many nodes beside the head, with one CPU each. Those that fit are kept."""
        usual = (f"--address={self.head.address}:6379", "--num-cpus=1")
        kept = [node for node in self.nodes if node.options == usual and node.is_alive][:size]
        for node in self.nodes:
            if node not in [self.head, *kept]:
                node.kill()
        return kept + [self.add_node() for _ in range(size - len(kept))]

    def delete_cluster(self):
        while self.nodes:
            self.nodes.pop().kill()

    @contextmanager
    def servers_away(self):
        ip("address", "del", f"{SERVERS}/24", "dev", "bridge0")
        try:
            yield
        finally:
            ip("address", "add", f"{SERVERS}/24", "dev", "bridge0")

    def hot(self, *arguments, env=None, **options):
        return hot(*arguments, added_env=self.environment | (env or {}), cwd=self.folder, **options)

    def _start(self, *options):
        self.nodes.append(Node(next(self._numbers), self.folder, self.environment, options))
        return self.nodes[-1]

"""Joins the Ray cluster that the environment names, or starts a private one on loopback."""

import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import TYPE_CHECKING, Any

from pipeline.training.environment import LOOPBACK_ENVIRONMENT, overriding, usable_cores

if TYPE_CHECKING:
    from pipeline.runs.run import Run

# By default Ray reports usage, and listens on an address that others could reach.
PRIVATE_ENVIRONMENT = LOOPBACK_ENVIRONMENT | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_worker_niceness": "0",
    # After Ray's one second, each shuffle would start new workers, whose imports take seconds.
    "RAY_idle_worker_killing_time_threshold_ms": "60000",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),  # Ray keeps the first that a process uses.
}
# A socket's path has at most 103 bytes on macOS and 107 on Linux, and Ray adds up to 64.
MAX_RAY_FOLDER_BYTES = 39


class Cluster(ExitStack):
    """Connects on first use, and disconnects at the end of the block. If the caller has already
    called `ray.init`, that connection is used and left open."""

    def __init__(self, min_cpus: int, *, forward_logs: bool = True) -> None:
        super().__init__()
        self._min_cpus, self._forward_logs = min_cpus, forward_logs
        self._is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        has_address = os.environ.get("RAY_ADDRESS", "local") not in ("", "local")
        self.is_private = not (has_address or self._is_connected)

    def connect(self) -> None:
        if self._is_connected:
            return
        for name, value in PRIVATE_ENVIRONMENT.items() if self.is_private else ():
            os.environ.setdefault(name, value)  # Before the import, which reads some of these.
        excepthook, on_sigterm = sys.excepthook, signal.getsignal(signal.SIGTERM)
        import ray

        self._is_connected = True
        # Ray puts the current folder first on its workers' path, where a user's own pipeline.py
        # would hide ours. An empty folder hides nothing.
        with chdir(self.enter_context(TemporaryDirectory(prefix="hot-"))):
            folder = self.enter_context(_ray_folder()) if self.is_private else None
            self.callback(ray.shutdown)
            if self.is_private:
                cpus = max(usable_cores(), self._min_cpus)
                _start_private_ray(
                    num_cpus=cpus, log_to_driver=self._forward_logs, _temp_dir=folder
                )
            else:
                ray.init(log_to_driver=self._forward_logs)
        sys.excepthook = excepthook  # Ray has replaced both.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)

    def for_workers(self, run: "Run") -> "Run":
        """Private workers start in another folder. Cluster nodes each find their own workdir."""
        job = run.job.model_copy(update={"workdir": str(run.job.local)})
        return replace(run, job=job) if self.is_private else run


@contextmanager
def _ray_folder() -> Iterator[str | None]:
    """None if Ray's own choice will do. Otherwise a short link to it, so that Ray's sockets can be
    named, and its logs and spilled objects still go where the user wants them."""
    folder = Path(os.environ.get("RAY_TMPDIR") or gettempdir(), "ray").absolute()
    if len(bytes(folder)) <= MAX_RAY_FOLDER_BYTES:
        yield None
        return
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="hot-", dir="/tmp") as short:
        (link := Path(short, "ray")).symlink_to(folder)
        yield str(link)


def _start_private_ray(**options: Any) -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    # Even without a dashboard or a usage report, Ray starts a server whose only work is to ask
    # cloud metadata addresses where it is running. No setting turns that off.
    # The monitor is the autoscaler, which has no work on one machine.
    no_server = overriding(Node, start_api_server=_do_nothing, start_monitor=_do_nothing)
    # A caller may have imported Ray before its environment was set.
    is_open = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"].lower() in ("1", "true")
    with no_server, overriding(ray_constants, ENABLE_RAY_CLUSTER=is_open):
        ray.init(address="local", include_dashboard=False, **options)


def _do_nothing(*arguments: Any, **options: Any) -> None:
    pass

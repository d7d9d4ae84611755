"""Real processes that start at once: each is a fork of a server that has done the slow imports."""

import atexit
import ctypes
import multiprocessing
import os
import sys
import threading
from contextlib import ExitStack, chdir
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

ROOT = Path(__file__).parents[2]
# Before any test, or any library that a test runs in this process, has changed it.
STARTING_ENVIRONMENT = dict(os.environ)
ON_CPU = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}  # CUDA does not survive a fork.
STARTING_PATH = sys.path[:]
# Not Ray, which reads its environment on import.
PRELOADED = [
    "pipeline.cli",
    "pipeline.training.worker",
    "pipeline.driver.stages",
    "pipeline.driver.train",
    "pipeline.inference.evaluation",
    "pipeline.inference.file_prediction",
    "pipeline.tasks.molecules.task",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # ZeRO imports it, and with it Inductor.
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
    "torch._dynamo",
    "torch_geometric",  # ogb.lsc imports it.
    "tests.support",
]


@cache
def start_fork_server():
    forkserver.set_forkserver_preload(PRELOADED)
    with chdir(ROOT), patch.dict(os.environ, STARTING_ENVIRONMENT | ON_CPU, clear=True):
        forkserver.ensure_running()


class Fork(ExitStack):
    """Calls a function in a process that leads its own process group, and that ends with the block.
    `env` adds to the environment. It shares the calling thread's network namespace."""

    def __init__(self, function, *arguments, cwd=".", env=None):
        super().__init__()
        start_fork_server()
        self._folder = Path(self.enter_context(TemporaryDirectory()))
        for name in ("stdout", "stderr"):
            (self._folder / name).touch()
        environment = os.environ | ON_CPU | (env or {})
        network = Path(f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net")
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_enter, args=(self._folder, cwd, environment, network, function, arguments)
        )
        self._process.start()
        self.pid = self._process.pid
        self.callback(self._process.join)
        self.callback(self._process.kill)

    def poll(self):
        return self._process.exitcode

    def wait(self):
        self._process.join()
        return self._process.exitcode

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text()


def fork_hot(*arguments, **options):
    return Fork(_hot, *map(str, arguments), **options)


def _hot(*arguments):
    from pipeline.cli import main

    sys.argv = ["hot", *arguments]
    main()


def _enter(folder, cwd, environment, network, function, arguments):
    if network.exists() and network.readlink() != Path("/proc/self/ns/net").readlink():
        with network.open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.setpgrp()
    os.chdir(cwd)
    os.environ.update(environment)
    sys.path[:] = STARTING_PATH  # Without a user's code that the test has trusted.
    for descriptor, name in [(1, "stdout"), (2, "stderr")]:
        with (folder / name).open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    try:
        function(*arguments)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.

"""Chooses the workers' device and their number, from Ray's resources."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Self

import ray
from ray._private.state import state as ray_state  # Ray has no public call for either use.

from pipeline.cluster.connect import Cluster
from pipeline.config.job import WorkerSettings
from pipeline.errors import RunError
from pipeline.training.environment import threads_per_worker, usable_cores
from preprocess.common.errors import UserError
from preprocess.common.release import release

POLL_SECONDS = 0.1
SETTLE_SECONDS = 1.0


@dataclass(frozen=True)
class Placement:
    workers: int
    gpu: bool
    threads: int = 1  # for each worker
    single_node: bool = False
    release: str = field(default_factory=release)


def worker_resources(gpu: bool) -> dict[str, float]:
    """What one worker takes of Ray's resources."""
    return {"CPU": 1.0, "GPU": 1.0} if gpu else {"CPU": 1.0}


class Reservation(ExitStack):
    """Placement groups for workers. An autoscaler sees them, and they end with the block."""

    def __init__(self, gpu: bool) -> None:
        super().__init__()
        self._resources = worker_resources(gpu)
        self._requests: list[Any] = []

    def request(self, count: int, *, together: bool) -> Self:
        for size in [count] if together else [1] * count:
            self._requests.append(request := ray.util.placement_group([self._resources] * size))
            self.callback(ray.util.remove_placement_group, request)
        return self

    def granted(self) -> int:
        return sum(
            request.bundle_count
            for request in self._requests
            if ray.util.placement_group_table(request).get("state") == "CREATED"
        )


def wait_for_resources(
    settings: WorkerSettings,
    workers: tuple[int, int],
    gpu: bool,
    say: Callable[[str], None],
    while_waiting: Callable[[], None] = lambda: None,
) -> int:
    """How many workers of this range can start now."""
    (fewest, most), start, announced = workers, time.monotonic(), False
    wanted = f"{fewest} {'GPU' if gpu else 'CPU'}(s)"
    with Reservation(gpu) as reservation:
        reservation.request(fewest, together=True)
        while not reservation.granted():
            waited = time.monotonic() - start
            if waited > settings.resource_wait:
                raise RunError(
                    f"the cluster did not grant {wanted} within {settings.section}.resource_wait="
                    f"{settings.resource_wait:g} seconds; it has {_resources()}"
                )
            if waited > SETTLE_SECONDS and not announced:
                say(f"Waiting up to {settings.resource_wait:g} s for {wanted}.")
                announced = True
            while_waiting()
            time.sleep(POLL_SECONDS)
        reservation.request(most - fewest, together=False)
        count = 0
        while count < (count := reservation.granted()) < most:
            time.sleep(SETTLE_SECONDS)
        return max(count, fewest)


def place_workers(
    settings: WorkerSettings,
    cluster: Cluster,
    earlier: Placement | None,
    say: Callable[[str], None],
    while_waiting: Callable[[], None] = lambda: None,
) -> Placement:
    """Keeps an earlier placement's device: a cluster that has lost its GPUs is waited for."""
    gpu = earlier.gpu if earlier else _wants_gpu(settings)
    if cluster.is_private:
        return _place_locally(settings, gpu)
    workers = wait_for_resources(settings, settings.worker_range, gpu, say, while_waiting)
    if not earlier and _wants_gpu(settings) != gpu:  # The autoscaler has added GPUs.
        return place_workers(settings, cluster, None, say, while_waiting)
    return Placement(workers, gpu, settings.threads or 1)


def draining_nodes() -> set[str]:
    """Those that have had notice of pre-emption."""
    return set(ray_state.get_draining_nodes())


def _wants_gpu(settings: WorkerSettings) -> bool:
    """Asks Ray, not torch: the driver often sits on a node that has no GPU."""
    if settings.gpu != "auto":
        return settings.gpu
    reachable = ray_state.get_max_resources_from_cluster_config() or {}
    return bool(ray.cluster_resources().get("GPU") or reachable.get("GPU"))


def _place_locally(settings: WorkerSettings, gpu: bool) -> Placement:
    fewest, most = settings.worker_range
    room = int(ray.cluster_resources().get("GPU", 0)) if gpu else usable_cores()
    if gpu and room < fewest:
        raise UserError(
            f"{settings.section}.workers={fewest} needs as many GPUs, and this machine has {room}; "
            f"set fewer workers, or {settings.section}.gpu=false"
        )
    workers = max(fewest, min(most, room))
    threads = settings.threads or threads_per_worker(workers)
    return Placement(workers, gpu, threads, single_node=True)


def _resources() -> str:
    total, free = ray.cluster_resources(), ray.available_resources()
    return " and ".join(
        f"{free.get(kind, 0):g} of {total.get(kind, 0):g} {kind}s free" for kind in ("CPU", "GPU")
    )

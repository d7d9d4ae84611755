"""Starts a run's workers as Ray actors in one placement group, and polls them.

Ray Train would add five processes to each start, and its restarts end workers without letting them
write a checkpoint.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.exceptions import GetTimeoutError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from pipeline.cluster.placement import Placement, worker_resources
from pipeline.cluster.worker import Rank, TrainWorker, WorkerInfo, WorkerStatus
from pipeline.runs.run import Run

POLL_SECONDS = 0.25
START_SECONDS = 120


class WorkerGroup:
    """No call waits for a worker, so the driver answers signals even if one is frozen."""

    def __init__(self, first: Any, running: list[Any], nodes: set[str]) -> None:
        self._first, self._first_result, self._running = first, running[0], running
        self._reply: Any = None
        self.nodes = nodes
        self.status = WorkerStatus()  # of rank 0, with the error of any rank

    @property
    def is_done(self) -> bool:
        return not self._running

    def poll(self, stop: bool) -> None:
        """Takes up to `POLL_SECONDS`. Raises a `RayError` if a worker has crashed."""
        self._reply = self._reply or self._first.status.remote(stop)
        ended, self._running = ray.wait(
            self._running, num_returns=len(self._running), timeout=POLL_SECONDS
        )
        if self._first_result in ended:
            self.status = ray.get(self._first_result)
        elif self._first_result in self._running and ray.wait([self._reply], timeout=0)[0]:
            self.status, self._reply = ray.get(self._reply), None
        for status in ray.get(ended):
            self.status.error = self.status.error or status.error


@contextmanager
def start_workers(
    run: Run, placement: Placement, while_waiting: Callable[[], None]
) -> Iterator[WorkerGroup]:
    """The workers end with the block, or with the driver."""
    with (
        TemporaryDirectory(prefix="hot-", ignore_cleanup_errors=True) as folder,
        start_actors(placement, while_waiting) as workers,
    ):
        actors, infos = zip(*workers, strict=True)
        # torch's TCP store listens on every interface, and asks the name server about each peer.
        rendezvous = f"file://{folder}/store" if placement.single_node else infos[0].free_address
        running = [
            actor.train.remote(run, placement, rank, rendezvous)
            for actor, rank in zip(actors, assign_ranks([*infos]), strict=True)
        ]
        yield WorkerGroup(actors[0], running, {info.node for info in infos})


@contextmanager
def start_actors(
    placement: Placement, while_waiting: Callable[[], None]
) -> Iterator[list[tuple[Any, WorkerInfo]]]:
    """Gives them node by node, so that neighbouring ranks share a node."""
    resources, deadline = worker_resources(placement.gpu), time.monotonic() + START_SECONDS
    with ExitStack() as stack:
        bundles = ray.util.placement_group([resources] * placement.workers)
        stack.callback(ray.util.remove_placement_group, bundles)
        actor_class: Any = ray.remote(TrainWorker)
        actor_class = actor_class.options(
            num_cpus=resources["CPU"],
            num_gpus=resources.get("GPU", 0),
            max_concurrency=2,
            scheduling_strategy=PlacementGroupSchedulingStrategy(bundles),
        )
        actors = [actor_class.remote() for _ in range(placement.workers)]
        for actor in actors:
            stack.callback(ray.kill, actor)
        replies = [actor.info.remote() for actor in actors]
        while ray.wait(replies, num_returns=len(replies), timeout=POLL_SECONDS)[1]:
            while_waiting()
            if time.monotonic() > deadline:
                raise GetTimeoutError(f"the workers did not start within {START_SECONDS} seconds")
        workers = zip(actors, ray.get(replies), strict=True)
        yield sorted(workers, key=lambda worker: (worker[1].node, worker[1].gpu or ""))


def assign_ranks(workers: list[WorkerInfo]) -> list[Rank]:
    ranks = []
    for rank, worker in enumerate(workers):
        local_rank = sum(earlier.node == worker.node for earlier in workers[:rank])
        node_gpus = tuple(peer.gpu for peer in workers if peer.node == worker.node and peer.gpu)
        ranks.append(Rank(rank, local_rank, node_gpus))
    return ranks

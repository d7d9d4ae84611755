"""The workers of `hot predict` as Ray actors, each of which builds the model once.

Ray Data's actor pool would leave a lost node's parts waiting for that actor to return, and would
retry without end a part that crashes its worker.
"""

import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from pipeline.cluster.connect import Cluster
from pipeline.cluster.placement import Placement, place_workers, worker_resources
from pipeline.config.prediction import PredictSettings
from pipeline.console import Console
from pipeline.errors import RunError
from pipeline.inference.parts.worker import Step, Worker
from pipeline.training.environment import collect_garbage_rarely, threads_per_worker
from preprocess.common.errors import UserError
from preprocess.common.release import require_release, this_host

POLL_SECONDS = 1.0
MAX_CRASHES = 5  # of one step


class ScoringActor:
    def __init__(self) -> None:
        collect_garbage_rarely()
        self._worker: Worker | None = None

    def ready(self) -> None:
        """Returns once Ray has found room for the actor."""

    def run(self, shared: list[Any], placement: Placement, step: Step[Any]) -> Any:
        """Returns the errors that have a message for the user, which Ray would bury."""
        try:
            if self._worker is None:
                require_release(placement.release, this_host())
                torch.set_num_threads(placement.threads)
                # Ray shows an actor only its own GPU.
                worker = replace(ray.get(shared[0]), device="cuda" if placement.gpu else "cpu")
                worker.output.require_visible()
                self._worker = worker
            return self._worker.run(step)
        except (UserError, OSError) as error:
            return error


class RayPool(ExitStack):
    """An actor gets a step only once it is placed and free, so the job follows the cluster as it
    shrinks and grows, and an autoscaler sees the actors that wait. They end with the block."""

    def __init__(self, cluster: Cluster, settings: PredictSettings, console: Console) -> None:
        super().__init__()
        self._settings, self._console = settings, console
        self._is_private = cluster.is_private
        fewest = settings.model_copy(update={"workers": settings.worker_range[0]})
        self._placement = place_workers(fewest, cluster, None, console.say)
        if cluster.is_private and not settings.threads:  # They share this machine's cores.
            threads = threads_per_worker(self._most_workers())
            self._placement = replace(self._placement, threads=threads)
        self._shared: list[Any] = []
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, int | None]] = {}  # its actor, and its step if any
        kind = "GPU" if self._placement.gpu else "CPU"
        console.say(f"Scoring on Ray, with up to {self._most_workers()} {kind} worker(s).")

    def run(self, worker: Worker, steps: Sequence[Step[Any]]) -> Iterator[tuple[int, Any]]:
        self._shared = self._shared or [ray.put(self._for_actors(worker))]
        waiting, unfinished = deque(range(len(steps))), len(steps)
        crashes, last_busy = Counter[int | None](), time.monotonic()
        while unfinished:
            self._start_actors(unfinished)
            while waiting and self._idle:
                actor, index = self._idle.pop(), waiting.popleft()
                call = actor.run.remote(self._shared, self._placement, steps[index])
                self._calls[call] = actor, index
            if len(waiting) < unfinished:
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > self._settings.resource_wait:
                raise RunError(
                    "the cluster had no room for a worker within predict.resource_wait="
                    f"{self._settings.resource_wait:g} seconds; the same command resumes the job"
                )
            for call in ray.wait([*self._calls], timeout=POLL_SECONDS)[0]:
                actor, step = self._calls.pop(call)
                try:
                    result = ray.get(call)
                except RayError as error:
                    ray.kill(actor)
                    if step is not None:
                        crashes[step] += 1
                        waiting.appendleft(step)
                    self._report_crash(error, is_fatal=crashes[step] == MAX_CRASHES)
                    # A lost node's idle actors must not each count as a crash of this step.
                    self._calls |= {idle.ready.remote(): (idle, None) for idle in self._idle}
                    self._idle = []
                    continue
                if isinstance(result, Exception):
                    raise result
                self._idle.append(actor)
                if step is not None:
                    unfinished -= 1
                    yield step, result

    def _for_actors(self, worker: Worker) -> Worker:
        """Private actors start in another folder. Cluster nodes each find their own workdir."""
        job = worker.job.model_copy(update={"workdir": str(worker.job.local)})
        return replace(worker, job=job) if self._is_private else worker

    def _most_workers(self) -> int:
        """Without `predict.workers`, one for each GPU or CPU that the cluster has now."""
        if "workers" in self._settings.model_fields_set:
            return self._settings.worker_range[1]
        return max(1, int(ray.cluster_resources().get("GPU" if self._placement.gpu else "CPU", 0)))

    def _start_actors(self, steps: int) -> None:
        resources, actor_class = worker_resources(self._placement.gpu), ray.remote(ScoringActor)
        options = {"num_cpus": resources["CPU"], "num_gpus": resources.get("GPU", 0)}
        for _ in range(min(steps, self._most_workers()) - len(self._idle) - len(self._calls)):
            actor: Any = actor_class.options(**options).remote()
            self.callback(ray.kill, actor)
            self._calls[actor.ready.remote()] = actor, None

    def _report_crash(self, error: RayError, is_fatal: bool) -> None:
        self._console.log_error(error)
        if isinstance(error, RayTaskError):  # Not a crash, but a fault that would only recur.
            cause = f"{type(error.cause).__name__}: {error.cause}"
            raise RunError(f"scoring failed: {cause}{self._console.details}") from error
        if is_fatal:
            raise RunError(
                f"{MAX_CRASHES} workers died on the same part; if they ran out of memory, set "
                "fewer predict.workers, or fewer predict.part_rows and another -o"
                + self._console.details
            ) from error
        self._console.say("A worker was lost, and another takes over its part.")

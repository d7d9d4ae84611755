"""The Ray side of training: an actor that runs Ray Train, and what each of its workers runs.

The driver polls the actor instead of calling `fit` itself. That leaves it free to show progress,
to answer signals and to end the workers at any time.
"""

import errno
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import ray

from pipeline.errors import RunError
from pipeline.placement import Placement
from pipeline.runs import Run
from preprocess.errors import UserError

NEWS_SECONDS = 0.25


@dataclass
class News:
    step: int | None = None  # None until the workers are ready
    metrics: dict[str, float] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    error: Exception | None = None  # one that a restart would only repeat


class Supervisor:
    def __init__(self) -> None:
        self._news = News()
        self._stop = False

    def fit(self, run: Run, placement: Placement) -> None:
        from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        from pipeline.process_group import WORKER_ENVIRONMENT, SharedGpus

        settings, supervisor = run.job.train, ray.get_runtime_context().current_actor
        # Checkpoints are the only record of progress, so Ray Train's own folder is scratch.
        scratch = run.folder / "ray"
        scratch.delete()
        DataParallelTrainer(
            lambda: _work(run, placement, supervisor),
            backend_config=SharedGpus(),
            scaling_config=ScalingConfig(num_workers=settings.workers, use_gpu=placement.gpu),
            run_config=RunConfig(
                name=uuid.uuid4().hex,
                storage_path=scratch.path,
                storage_filesystem=scratch.filesystem,
                failure_config=FailureConfig(max_failures=settings.max_restarts),
                worker_runtime_env={"env_vars": WORKER_ENVIRONMENT},
            ),
        ).fit()
        scratch.delete()

    def show(self, step: int, metrics: dict[str, float]) -> bool:
        self._news.step, self._news.metrics = step, metrics
        return self._stop

    def say(self, message: str) -> None:
        self._news.messages.append(message)

    def fail(self, error: Exception) -> None:
        self._news.error = self._news.error or error

    def news(self, stop: bool) -> News:
        self._stop = stop
        return self._news


class _LineToDriver:
    def __init__(self, supervisor: Any) -> None:
        self._supervisor = supervisor
        self._reply: Any = None
        self._sent_at = -NEWS_SECONDS
        self._stop = False

    def say(self, message: str) -> None:
        ray.get(self._supervisor.say.remote(message))

    def show(self, step: int, metrics: dict[str, float]) -> None:
        if time.monotonic() - self._sent_at < NEWS_SECONDS:
            return
        if self._reply is not None:
            if not ray.wait([self._reply], timeout=0)[0]:
                return
            self._stop = ray.get(self._reply)
        self._reply, self._sent_at = self._supervisor.show.remote(step, metrics), time.monotonic()

    def wants_stop(self) -> bool:
        return self._stop


def _work(run: Run, placement: Placement, supervisor: Any) -> None:
    from pipeline.process_group import process_group

    try:
        with process_group(placement, run.job.train.collective_timeout) as device:
            from pipeline.training.ranks import Ranks
            from pipeline.training.worker import work

            ranks = Ranks.join(run.job.train.collective_timeout)
            work(run, ranks, device, _LineToDriver(supervisor))
    except (UserError, RunError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        ray.get(supervisor.fail.remote(error))

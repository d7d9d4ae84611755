"""The Ray side of training: an actor that runs Ray Train, and what each of its workers runs.

The driver polls the actor instead of calling `fit` itself. That leaves it free to show progress,
to answer signals and to end the workers at any time.
"""

import errno
import os
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import ray

from pipeline.errors import RunError
from pipeline.runs import Run
from preprocess.errors import UserError

NEWS_SECONDS = 0.25


@dataclass
class News:
    step: int | None = None  # None until the workers are ready
    metrics: dict[str, float] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    error: Exception | None = None  # one that a restart would only repeat


@dataclass(frozen=True)
class Placement:
    gpu: bool
    threads: int  # for each worker


class Supervisor:
    def __init__(self) -> None:
        self._news = News()
        self._stop = False

    def fit(self, run: Run, placement: Placement) -> None:
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchConfig, TorchTrainer

        settings, supervisor = run.job.train, ray.get_runtime_context().current_actor
        # Checkpoints are the only record of progress, so Ray Train's own folder is scratch.
        scratch = run.folder / "ray"
        scratch.delete()
        TorchTrainer(
            lambda: _work(run, placement, supervisor),
            torch_config=TorchConfig(timeout_s=settings.collective_timeout),
            scaling_config=ScalingConfig(num_workers=settings.workers, use_gpu=placement.gpu),
            run_config=RunConfig(
                name=uuid.uuid4().hex,
                storage_path=scratch.path,
                storage_filesystem=scratch.filesystem,
                failure_config=FailureConfig(max_failures=settings.max_restarts),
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
    try:
        # Before DeepSpeed is imported: it would take any GPU that it finds.
        os.environ["DS_ACCELERATOR"] = "cuda" if placement.gpu else "cpu"
        import torch
        from ray.train.torch import get_device

        if placement.gpu and not torch.cuda.is_available():
            raise UserError(
                "Ray gave a worker a GPU that its torch cannot use; "
                "install a CUDA build of torch there, or set train.gpu=false"
            )
        from pipeline.training.ranks import Ranks
        from pipeline.training.worker import work

        device = get_device()
        if placement.gpu:  # DeepSpeed takes this as the index of its device.
            os.environ["LOCAL_RANK"] = str(device.index)
        torch.set_num_threads(placement.threads)
        ranks = Ranks.join(run.job.train.collective_timeout)
        work(run, ranks, device, _LineToDriver(supervisor))
    except (UserError, RunError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        ray.get(supervisor.fail.remote(error))

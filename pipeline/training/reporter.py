"""Writes a run's metrics and checkpoints to storage, and sends its progress to the driver."""

import time
from dataclasses import replace
from typing import Any, Protocol

from pipeline.runs.checkpoints import Checkpoints, Progress, Snapshot
from pipeline.runs.metric_log import MetricLogWriter
from pipeline.runs.run import Run
from pipeline.runs.stored_model import StoredModel
from pipeline.tasks import Task
from pipeline.training.loader import Loader
from pipeline.training.loop import selection_name, selection_value

FLUSH_SECONDS = 20


class Driver(Protocol):
    """A worker's channel to the driver."""

    def say(self, message: str) -> None: ...

    def show(self, step: int, metrics: dict[str, float]) -> None:
        """Called at every step, so it must not block."""

    def wants_stop(self) -> bool: ...


class StorageReporter:
    """Only rank 0 writes."""

    def __init__(
        self, run: Run, task: Task[Any], loader: Loader, driver: Driver, resumed: Progress
    ) -> None:
        self._run, self._task, self._loader, self._driver = run, task, loader, driver
        self._metric_log = MetricLogWriter(run.metric_log) if loader.ranks.is_first else None
        self._metrics: dict[str, float] = {}
        self._flushed_at = self._saved_at = time.monotonic()
        self.saved = resumed

    def advance(self, step: int) -> None:
        if self._metric_log:
            self._driver.show(step, self._metrics)

    def record(self, step: int, metrics: dict[str, float]) -> None:
        if self._metric_log:
            shown = ("loss", self._task.rate_name)
            self._metrics |= {name: metrics[name] for name in shown if name in metrics}
            if (name := selection_name(self._task)) in metrics:  # A search ranks trials by it.
                self._metrics[name] = selection_value(self._task, metrics)
            self._metric_log.add(step, metrics)
            if time.monotonic() - self._flushed_at > FLUSH_SECONDS:
                self.flush()

    def flush(self) -> None:
        if self._metric_log:
            self._metric_log.flush()
            self._flushed_at = time.monotonic()

    def checkpoint(self, progress: Progress, snapshot: Snapshot) -> None:
        if self._metric_log:
            self.flush()  # First, since steps before a checkpoint are never replayed.
            run, checkpoints = self._run, Checkpoints(self._run.checkpoints)
            model = StoredModel(
                run.job.task, self._task, snapshot.weights, run.origin(progress.step), run.job.code
            )
            if self._task.maps_shards:
                model = replace(model, shards=run.shards, lacks_data=True)
            epoch, position = self._loader.position(progress.step)
            recipe = run.job.train.model_dump(include={"optimizer", "rate", "warmup", "decay"})
            context = {
                "schedule": recipe | {"steps": run.total_steps},
                "loader": {"shards": run.manifest.fingerprint, "epoch": epoch, "row": position},
            }
            checkpoints.write(progress, model, snapshot, context)
            checkpoints.keep_only(progress, self.saved)
        self.saved, self._saved_at = progress, time.monotonic()

    def wants_checkpoint(self) -> bool:
        age = time.monotonic() - self._saved_at
        # The other ranks' clocks would count the time that the first spends writing.
        return self._loader.ranks.is_first and age > self._run.job.train.checkpoint_seconds

    def wants_stop(self) -> bool:
        return self._driver.wants_stop()

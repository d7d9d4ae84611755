"""The driver's side of training: start the workers, follow them, and stop them on a signal."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.console import Console
from pipeline.errors import Interrupted, RunError
from pipeline.placement import place_workers
from pipeline.runs import Run
from pipeline.supervisor import NEWS_SECONDS, News, Supervisor


def train_on_ray(run: Run, console: Console, meanwhile: Callable[[], None]) -> None:
    """Returns once the run's result is written. `meanwhile` is called as it goes."""
    placement = place_workers(run.job.train)
    device = "GPU" if placement.gpu else "CPU"
    console.say(f"Starting {run.job.train.workers} {device} worker(s) for run {run.name}.")
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(Supervisor)
    supervisor = actor.options(num_cpus=0, max_concurrency=4, scheduling_strategy=here).remote()
    fitting = supervisor.fit.remote(run, placement)
    with _noting_signals() as signals, ExitStack() as stack:
        stack.callback(ray.kill, supervisor)
        display = _Display(console, run.total_steps, stack)
        try:
            done = False
            while not done:
                done = bool(ray.wait([fitting], timeout=NEWS_SECONDS)[0])
                news: News = ray.get(supervisor.news.remote(stop=bool(signals)))
                display.show(news, done and run.result_file.is_file())
                if news.error:
                    raise news.error
                if len(signals) > (0 if news.step is None else 1):
                    break
                meanwhile()
            else:
                ray.get(fitting)
        except RayError as error:
            if not signals:
                cause = str(error).strip().splitlines()[-1]
                raise RunError(f"training failed: {cause}\nDetails: {console.log}") from error
    if not run.result_file.is_file():
        raise Interrupted("stopped; the same command resumes the run", signals[0])


class _Display:
    def __init__(self, console: Console, total: int, stack: ExitStack) -> None:
        self._console, self._total, self._stack = console, total, stack
        self._bar: Any = None
        self._said = 0

    def show(self, news: News, finished: bool) -> None:
        for message in news.messages[self._said :]:
            self._console.say(message)
        self._said = len(news.messages)
        if news.step is None:
            return
        if self._bar is None:
            bar = self._console.bar("Training", self._total, "step", initial=news.step)
            self._bar = self._stack.enter_context(bar)
        hidden = ("learning_rate", "gradient_norm")
        shown = {name: value for name, value in news.metrics.items() if name not in hidden}
        self._bar.set_postfix(shown, refresh=False)
        self._bar.update((self._total if finished else news.step) - self._bar.n)


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []

    def note(number: int, _frame: Any) -> None:
        received.append(number)

    previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

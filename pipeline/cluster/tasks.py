"""Maps a function over pieces of rows as Ray tasks. It needs a running Ray."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from preprocess.common.errors import UserError
from preprocess.common.release import release, require_release, this_host


def map_as_tasks(function: Callable[[Any], Any], pieces: Sequence[Any]) -> Iterator[Any]:
    """In the order of the pieces. Ray runs a lost node's tasks again."""
    driver_release = release()

    @ray.remote
    def task(piece: Any) -> Any:
        try:
            require_release(driver_release, this_host())
            return function(piece)
        except UserError as error:  # Ray would bury the message in tracebacks.
            return error

    results = deque(map(task.remote, pieces))
    while results:
        if isinstance(result := ray.get(results.popleft()), UserError):
            raise result
        yield result

"""One driver for each run. A lock ends with its holder, so nobody clears one by hand."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from preprocess.errors import UserError
from preprocess.storage import Location


@contextmanager
def sole_driver(folder: Location) -> Iterator[None]:
    lock = FileLock(Path(folder.path, ".lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(
            f"another command is already training {folder}; "
            "wait for it, or set another seed for a run beside it"
        ) from None
    try:
        yield
    finally:
        lock.release()

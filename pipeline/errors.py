"""Ways for a run to end early that are not a mistake in its input."""


class RunError(Exception):
    """Shown as a message, without a traceback."""

    exit_status = 1


class Interrupted(RunError):
    def __init__(self, signal_number: int) -> None:
        super().__init__("stopped; the same command resumes the run")
        self.exit_status = 128 + signal_number


class JobFailed(RunError):
    """A job on a cluster, whose exit status is passed on."""

    def __init__(self, message: str, exit_status: int | None) -> None:
        super().__init__(message)
        self.exit_status = exit_status if exit_status and exit_status > 0 else 1

"""Ways for a run to end early that are not a mistake in its input."""


class RunError(Exception):
    """Shown as a message, without a traceback."""

    exit_status = 1


class Interrupted(RunError):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number

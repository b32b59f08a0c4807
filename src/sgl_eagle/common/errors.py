"""Failures that are expected, and so are reported in one message with no traceback."""


class SglEagleError(Exception):
    """A failed check or run. The message says what was found, what was expected and what to do."""

    exit_code = 1


class UsageError(SglEagleError):
    """The command line asks for something that cannot be done."""

    exit_code = 2


class ReportedError(SglEagleError):
    """A failure that this process or another has reported. Only its exit status is passed on."""

    def __init__(self, exit_code: int) -> None:
        super().__init__()
        self.exit_code = exit_code

"""The exit statuses of the command line."""

from enum import IntEnum


class ExitStatus(IntEnum):
    SUCCESS = 0
    INTERNAL_ERROR = 1
    INVALID_INPUT = 2
    NOT_CONVERGED = 3
    INTERRUPTED = 130

"""The ways in which a command ends with a status other than 0 or 1."""

from numadeck.errors import NumadeckError

INTERRUPTED = 130


class UsageError(NumadeckError):
    """The command line itself is wrong."""

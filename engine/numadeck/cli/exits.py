"""The ways in which a command ends with a status other than 0 or 1."""

from collections.abc import Iterator
from contextlib import contextmanager

from numadeck.errors import NumadeckError, SettingsError

INTERRUPTED = 130


class UsageError(NumadeckError):
    """The command line itself is wrong."""


@contextmanager
def checking_flags() -> Iterator[None]:
    """A setting that is refused in here is the command line's fault."""
    try:
        yield
    except SettingsError as error:
        raise UsageError(error.cause, error.remedy) from None

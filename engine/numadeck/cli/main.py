"""The `numadeck` command: turns whatever ends it into one message and an exit status."""

import errno
import os
import sys
from typing import NoReturn

from numadeck.cli.exits import INTERRUPTED, UsageError
from numadeck.errors import NumadeckError


def main() -> None:
    try:
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
        from numadeck.cli.app import app  # Here, so that an early Ctrl-C shows no traceback.

        try:
            app(prog_name="numadeck")
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except NumadeckError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        _fail("Out of memory. Choose a smaller format, context or batch.")
    except Exception as error:
        if os.environ.get("NUMADECK_TRACEBACK"):
            raise
        if isinstance(error, ImportError):
            _fail(f"The installation is broken: {error}. `numadeck doctor` names the library.")
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            # Python would try what is left in the buffer again as it exits, and complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            _fail(f"The output cannot be written: {error.strerror}. Make room on its disk.")
        _fail(f"Something unexpected went wrong: {error!r}. NUMADECK_TRACEBACK=1 shows where.")


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)

"""`numadeck report`."""

from pathlib import Path
from typing import Annotated

import typer

from numadeck.cli.exits import UsageError
from numadeck.cli.flags import AsJson
from numadeck.cli.output import print_json
from numadeck.errors import StorageError
from numadeck.monitor import Monitor

_LATEST = 8


def report(
    monitor: Monitor,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="Where to write the page.")
    ],
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help=f"Runs. By default, the last {_LATEST} measured."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write recorded runs as one HTML page to hand over."""
    from numadeck.records.history import History
    from numadeck.records.report import MOST_RUNS, write_report

    if len(ids or ()) > MOST_RUNS:
        raise UsageError(f"A report holds at most {MOST_RUNS} runs.", "Name fewer.")
    if output.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{output} is not the name of a page.", "End it with .html.")
    store = History()
    if ids:
        runs = [store.run(id) for id in ids]
    else:
        runs = store.runs(monitor=monitor)
        measured = [run for run in runs if run.kind not in ("generate", "serve")]
        runs = (measured or runs)[:_LATEST][::-1]
    if not runs:
        raise StorageError("No runs are recorded.", "Run bench, sweep, trace or tune first.")
    write_report(runs, path := output.expanduser())
    if as_json:
        print_json({"path": str(path), "runs": [run.id for run in runs]})
    else:
        print(f"Wrote {len(runs)} run(s) to {path}.")

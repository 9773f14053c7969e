"""`numadeck history`."""

import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import msgspec
import typer

from numadeck.cli.exits import UsageError
from numadeck.cli.flags import AsJson
from numadeck.cli.output import print_facts, print_json, print_table
from numadeck.monitor import Monitor
from numadeck.units import format_bytes

if TYPE_CHECKING:
    from numadeck.protocol.runs import Run

_LISTED = 20


def history(
    monitor: Monitor,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Runs to show side by side.")
    ] = None,
    kind: Annotated[
        str | None, typer.Option(help="bench, sweep, trace, quality, tune, generate or serve.")
    ] = None,
    model: Annotated[str, typer.Option(help="Only models whose name has this in it.")] = "",
    limit: Annotated[
        int | None, typer.Option(min=1, max=10**9, help=f"How many. The table shows {_LISTED}.")
    ] = None,
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write them to a .csv or .json file.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the runs named.")] = False,
    as_json: AsJson = False,
) -> None:
    """List, compare, export or delete recorded runs, the newest first."""
    from numadeck.protocol.runs import RunKind
    from numadeck.records.history import History
    from numadeck.records.history_export import export_runs

    kinds: dict[str, RunKind] = {name: name for name in get_args(RunKind)}
    wanted = kinds.get(kind.strip().lower()) if kind else None
    if kind and not wanted:
        raise UsageError(f"kind cannot be {kind!r}.", f"Give one of {', '.join(kinds)}.")
    if delete and not ids:
        raise UsageError("--delete needs the ids of the runs.", "`numadeck history` lists them.")
    store, most = History(), limit or (None if export or as_json else _LISTED)
    runs = [store.run(id) for id in ids] if ids else store.runs(wanted, model, most, monitor)
    if export:
        export_runs(runs, export.expanduser())
        print(f"Wrote {len(runs)} run(s) to {export}.", file=sys.stderr)
    if delete:
        store.delete(run.id for run in runs)
        print(f"Deleted {len(runs)} run(s).", file=sys.stderr)
    if as_json:
        print_json({"runs": runs})
    elif not (export or delete):
        (_compare if ids else _list)(runs)


def _when(run: "Run") -> str:
    return f"{datetime.fromtimestamp(run.time_s):%Y-%m-%d %H:%M}"


def _figure(run: "Run", key: str) -> str:
    if (value := run.metrics.get(key)) is None:
        return ""
    if "bytes" in key:
        return format_bytes(value)
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _list(runs: list["Run"]) -> None:
    if not runs:
        print("No runs are recorded. bench, quality, tune and run each add one.")
    keys = ("decode_tps", "prefill_tps", "peak_bytes", "kl")
    print_table(
        "Runs",
        ("Id", "When", "Kind", "Model", "Quant", ">Decode", ">Prefill", ">Memory", ">KL"),
        [
            (
                run.id[:8],
                _when(run),
                run.kind,
                run.model,
                run.setup.get("quant", ""),
                *(_figure(run, key) for key in keys),
            )
            for run in runs
        ],
    )


def _compare(runs: list["Run"]) -> None:
    from numadeck.cli.sweep import print_sweep
    from numadeck.cli.trace import print_trace
    from numadeck.cli.tune import print_search
    from numadeck.records.comparing import differences

    columns = [
        {
            "when": _when(run),
            **{key: getattr(run, key) for key in ("kind", "model", "machine", "version")},
            **run.setup,
            **{key: _figure(run, key) for key in run.metrics},
        }
        for run in runs
    ]
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [(name, *(column.get(name, "") for column in columns)) for name in names]
    print_table("Runs", ("", *(run.id[:8] for run in runs)), rows)
    differing = [(name, *values) for name, values in differences(runs).items()]
    print_table("What differs", ("", *(run.id[:8] for run in runs)), differing)
    for run in runs:
        print_facts(f"Settings of {run.id[:8]}", msgspec.to_builtins(run.settings))
        if run.tune:
            print_search(run.tune)
        if run.sweep:
            print_sweep(run.sweep)
        if run.trace:
            print_trace(run.trace)

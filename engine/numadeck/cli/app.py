"""The table of commands."""

from typing import Annotated

import typer

import numadeck
from numadeck.cli import (
    bench,
    devices,
    doctor,
    export,
    gui,
    history,
    maintenance,
    plan,
    profiles,
    quality,
    recommend,
    report,
    run,
    serve,
    sweep,
    trace,
    tune,
)
from numadeck.cli.flags import GivenSettings, command

app = typer.Typer(
    name="numadeck",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# These modules import the engine inside their commands, so that help and completion stay quick.
for function in (
    gui.gui,
    devices.devices,
    plan.plan,
    run.run,
    recommend.recommend,
    bench.bench,
    trace.trace,
    sweep.sweep,
    quality.quality,
    tune.tune,
    history.history,
    report.report,
    profiles.profiles,
    export.export,
    serve.serve,
    doctor.doctor,
    maintenance.clear_compile_cache,
    maintenance.install_launcher,
    maintenance.engine,
):
    app.command()(command(function))


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        print(f"numadeck {numadeck.__version__}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Run language models quantized and split across NUMA nodes. Alone, opens the window."""
    if context.invoked_subcommand is None:
        gui.gui(GivenSettings({}))

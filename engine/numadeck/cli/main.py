"""The `numadeck` command."""

import os
import sys
from typing import Annotated, NoReturn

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
    run,
    serve,
    tune,
)
from numadeck.cli.flags import GivenSettings, UsageError, command
from numadeck.errors import NumadeckError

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
    bench.bench,
    quality.quality,
    tune.tune,
    history.history,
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


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        app(prog_name="numadeck")
    except NumadeckError as error:
        _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except MemoryError:
        _fail("Out of memory. Choose a smaller format, context or batch.")
    except Exception as error:
        if os.environ.get("NUMADECK_TRACEBACK"):
            raise
        _fail(f"Something unexpected went wrong: {error!r}. NUMADECK_TRACEBACK=1 shows where.")


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)

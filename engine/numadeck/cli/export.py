"""`numadeck export`."""

from typing import Annotated

import msgspec
import typer

from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_json
from numadeck.monitor import Monitor
from numadeck.settings import Settings
from numadeck.units import format_bytes


def export(
    model: Annotated[str, model_argument()],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE.gguf", help="The file.")],
    settings: Settings,
    monitor: Monitor,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write the model, in the formats that it loads in, as a GGUF file for llama.cpp."""
    from numadeck.export.writing import load_and_export

    report = load_and_export(settings, output, overwrite, monitor)
    if as_json:
        print_json(msgspec.structs.asdict(report))
    else:
        types = ", ".join(f"{count} {name}" for name, count in report.types.items())
        print(f"Wrote {report.path}: {format_bytes(report.size_bytes)}; tensors: {types}.")

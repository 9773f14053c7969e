"""`numadeck gui`."""

from typing import Annotated

import typer

from numadeck.cli.flags import GivenSettings, model_argument
from numadeck.settings_parser import parse_settings


def gui(given: GivenSettings, model: Annotated[str | None, model_argument()] = None) -> None:
    """Open the window. Without a model or a flag, it starts from its last settings."""
    from numadeck_gui.app import main

    raise typer.Exit(main(parse_settings(given) if given else None))

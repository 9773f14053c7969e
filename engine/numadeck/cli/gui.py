"""`numadeck gui`."""

from typing import Annotated

import typer

from numadeck.cli.exits import UsageError, checking_flags
from numadeck.cli.flags import GivenSettings, model_argument
from numadeck.settings.parser import parse_settings


def gui(
    given: GivenSettings,
    model: Annotated[str | None, model_argument()] = None,
    host: Annotated[
        str | None, typer.Option(metavar="USER@HOST", help="Run the engine there, through ssh.")
    ] = None,
    remote_program: Annotated[
        str | None, typer.Option(metavar="PATH", help="numadeck on that host, if not on its PATH.")
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Start the demo's loop.")] = False,
) -> None:
    """Open the window. Without a model or a flag, it starts from its last settings."""
    from numadeck.protocol.remote import parse_remote
    from numadeck_gui.app import main

    settings = parse_settings(given) if given else None
    if host is None:
        if remote_program is not None:
            raise UsageError("--remote-program needs --host.", "Say which machine it is on.")
        raise typer.Exit(main(settings, demo=demo))
    with checking_flags():
        remote = parse_remote(host, remote_program or "")
    raise typer.Exit(main(settings, host=remote, demo=demo))

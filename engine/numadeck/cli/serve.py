"""`numadeck serve`."""

import sys
import time
from typing import Annotated

import typer

from numadeck.cli.exits import UsageError
from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_json
from numadeck.cli.terminal import TerminalMonitor
from numadeck.monitor import Monitor
from numadeck.protocol.server_report import ServedRequest, ServerOptions
from numadeck.settings import Settings
from numadeck.settings.parser import parse_settings

_DEFAULTS = ServerOptions()
_POLL_S = 0.05
_SHUTDOWN_S = 8.0  # At most, for ending the streams and the last save. Docker allows ten.


def serve(
    model: Annotated[str, model_argument()],
    settings: Settings,
    monitor: Monitor,
    more: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Further models to serve.")
    ] = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 takes any free port.")
    ] = _DEFAULTS.port,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs an API key.")
    ] = _DEFAULTS.address,
    api_key: Annotated[
        str, typer.Option(metavar="KEY", envvar="NUMADECK_API_KEY", help="What clients must send.")
    ] = "",
    queue: Annotated[
        int, typer.Option(min=0, max=1024, help="How many requests may wait; more get 429.")
    ] = _DEFAULTS.queue,
    library: Annotated[
        bool, typer.Option("--library", help="Load local models and profiles when they are named.")
    ] = False,
    folder: Annotated[
        list[str] | None, typer.Option(help="A folder of models for --library. Repeat it.")
    ] = None,
    strict_names: Annotated[
        bool, typer.Option("--strict-names", help="Refuse a request for an unknown model.")
    ] = False,
    separate_reasoning: Annotated[
        bool, typer.Option("--separate-reasoning", help="Never leave reasoning in the text.")
    ] = False,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="ORIGIN", help="Such as app://*. Repeat it.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Such as host.docker.internal.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs until Ctrl-C or SIGTERM."""
    from numadeck.http.server import HttpServer
    from numadeck.http.switchboard import Library
    from numadeck.runtime.models import Models

    if folder and not library:
        raise UsageError("--folder belongs to --library.", "Add that, or leave it out.")
    allowed = tuple(allow_origin or ()), tuple(allow_host or ())
    options = ServerOptions(
        host, port, api_key, queue, library, strict_names, separate_reasoning, *allowed
    )
    server = HttpServer(options, Models(), Library(settings, tuple(folder or ())))
    try:
        each_one = settings, *(parse_settings({"model": other}, settings) for other in more or ())
        names = [server.switchboard.start_with(each, monitor).name for each in each_one]
        server.start()
        if isinstance(monitor, TerminalMonitor):
            monitor.grace_s = _SHUTDOWN_S
        if as_json:
            print_json({"url": server.url, "model": names[0], "models": names})
        else:
            print(f"Serving {', '.join(names)} at {server.url}", flush=True)
        while True:
            time.sleep(_POLL_S)
            monitor.check()
            server.periods.save(monitor)
            for request in server.take_finished():
                print(_describe(request), file=sys.stderr)
    finally:
        server.stop()
        server.periods.save(monitor, now=True)


def _describe(request: ServedRequest) -> str:
    counts = f"{request.prompt_tokens} prompt tokens, {request.generated_tokens} generated"
    # An error can quote what a client sent, which must not reach the terminal as control codes.
    outcome = repr(request.error) if request.error else counts
    return f"{request.status} {request.route} {request.seconds:.2f} s: {outcome}"

"""`numadeck serve`."""

import sys
import time
from typing import Annotated

import typer

from numadeck.cli.flags import AsJson, model_argument
from numadeck.cli.output import print_json
from numadeck.cli.terminal import TerminalMonitor
from numadeck.monitor import Monitor
from numadeck.protocol.server_report import ServedRequest, ServerOptions
from numadeck.settings import Settings

_DEFAULTS = ServerOptions()
_POLL_S = 0.05
_SHUTDOWN_S = 8.0  # At most, for ending the streams and the last save. Docker allows ten.


def serve(
    model: Annotated[str, model_argument()],
    settings: Settings,
    monitor: Monitor,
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
    as_json: AsJson = False,
) -> None:
    """Serve an OpenAI-compatible API until Ctrl-C or SIGTERM."""
    from numadeck.http.server import HttpServer
    from numadeck.runtime.models import Models
    from numadeck.runtime.starting import load_runner

    models = Models()
    server = HttpServer(ServerOptions(host, port, api_key, queue), models)
    try:
        models.add(runner := load_runner(settings, monitor))
        server.start()
        if isinstance(monitor, TerminalMonitor):
            monitor.grace_s = _SHUTDOWN_S
        if as_json:
            print_json({"url": server.url, "model": runner.preview.name})
        else:
            print(f"Serving {runner.preview.name} at {server.url}", flush=True)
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

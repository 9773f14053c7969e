"""The listening socket, and uvicorn on a thread of its own."""

import ipaddress
import os
import socket
import threading

import uvicorn

from numadeck.errors import SettingsError
from numadeck.http.admission import Admission
from numadeck.http.app import build_app
from numadeck.http.exchange import Serving
from numadeck.http.switchboard import Library, Switchboard
from numadeck.protocol.server_report import ServedRequest, ServerOptions, ServerStatus
from numadeck.runtime.models import Models

_MAX_QUEUE = 1024
_SHUTDOWN_S = 1
_KEEP_ALIVE_S = 75  # Longer than clients keep a connection, so that they are the ones to close it.


class HttpServer:
    """Takes its port at once, so that a taken one is reported early. Answers after `start`."""

    def __init__(
        self, options: ServerOptions, models: Models, library: Library | None = None
    ) -> None:
        _check(options)
        self._socket, is_loopback = _listen(options)
        address, port = self._socket.getsockname()[:2]
        self.url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        self.switchboard = Switchboard(models, options, library)
        self._serving = Serving(options, self.switchboard, Admission(options.queue))
        self.periods = self._serving.periods
        config = uvicorn.Config(
            build_app(self._serving, is_loopback),
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), name="numadeck-http", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Fail what is unfinished, and free the port."""
        self._serving.stop()
        self._server.should_exit = True
        if self._thread.is_alive():
            self._thread.join()
        self._socket.close()

    def status(self) -> ServerStatus:
        serving = self._serving
        runner, counts = serving.models.find(), serving.log.by_status()
        running, waiting = serving.admission.count(serving.models.runners)
        return ServerStatus(
            url=self.url,
            model=runner.name if runner else None,
            running=running,
            waiting=waiting,
            served=counts[200],
            failed=counts.total() - counts[200] - counts[429],
            rejected=counts[429],
            prompt_tokens=serving.log.tokens["prompt_tokens"],
            generated_tokens=serving.log.tokens["generated_tokens"],
            parallel=runner.parallel if runner else 0,
            cache=runner.cache_use if runner else None,
            models=self.switchboard.loaded(),
        )

    def take_finished(self) -> tuple[ServedRequest, ...]:
        """The latest requests that finished since the last call."""
        return self._serving.log.take_recent()


def _check(options: ServerOptions) -> None:
    if not 0 <= options.port < 1 << 16:
        raise SettingsError(f"There is no port {options.port}.", "Give 1 to 65535, or 0 for any.")
    if not 0 <= options.queue <= _MAX_QUEUE:
        raise SettingsError(f"The queue cannot hold {options.queue}.", f"Give 0 to {_MAX_QUEUE}.")
    if not all("!" <= letter <= "~" for letter in options.api_key):
        raise SettingsError(
            "The API key cannot travel in a header.", "Use ASCII letters, digits and signs only."
        )
    for given in (*options.allowed_origins, *options.allowed_hosts):
        if given.count("*") > 1 or not given.strip():
            raise SettingsError(
                f"{given!r:.80} cannot be allowed.", "Give a name with at most one *."
            )
        if (
            given.rstrip("/") in ("*", "http*", "http://*", "https://*", "*://*", "null")
            and not options.api_key
        ):
            raise SettingsError(
                f"Allowing {given} would let any website in.", "Set an API key too."
            )


def _listen(options: ServerOptions) -> tuple[socket.socket, bool]:
    """The socket, and whether only this machine can reach it."""
    name = options.address.strip().strip("[]")
    try:
        found = socket.getaddrinfo(name, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        remedy = "Give 127.0.0.1 for this machine alone, or 0.0.0.0 for every network."
        raise SettingsError(f"{name!r:.80} is not an address.", remedy) from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    is_loopback = ipaddress.ip_address(address[0]).is_loopback
    if not is_loopback and not options.api_key:
        raise SettingsError(
            f"Other machines can reach {name}, so serving there needs an API key.",
            "Set one, or serve on 127.0.0.1.",
        )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise SettingsError(
            f"Cannot listen on {name} port {options.port}: {os.strerror(error.errno or 0)}.",
            "Choose another port or address.",
        ) from None
    # Connections inherit this. Without it, a reply's body waits for its headers' delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, is_loopback

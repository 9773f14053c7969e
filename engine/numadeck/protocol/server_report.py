"""How the HTTP server is set up and what it has done. Plain data, safe in the window."""

import msgspec


class ServerOptions(msgspec.Struct, frozen=True):
    address: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free port.
    api_key: str = ""  # Required on any address but loopback.
    queue: int = 32  # Requests that may wait behind the running one.


class ServerStatus(msgspec.Struct, frozen=True):
    url: str  # What an OpenAI client takes as its base URL.
    model: str | None
    running: int
    waiting: int
    served: int
    failed: int
    rejected: int  # Turned away because the queue was full.
    prompt_tokens: int
    generated_tokens: int


class ServedRequest(msgspec.Struct):
    """One finished request, without its text."""

    time_s: float  # Unix time of its arrival.
    route: str
    status: int = 499  # The HTTP status, or 499 when the client left first.
    seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_token_s: float | None = None  # From the start of its turn.
    decode_tps: float = 0.0
    error: str = ""

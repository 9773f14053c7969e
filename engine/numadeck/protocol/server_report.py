"""How the HTTP server is set up and what it has done. Plain data, safe in the window."""

import msgspec


class ServerOptions(msgspec.Struct, frozen=True):
    address: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free port.
    api_key: str = ""  # Required on any address but loopback.
    queue: int = 32  # Requests that may wait behind the running ones.
    library: bool = False  # Local models and profiles are loaded when a request names them.
    strict_names: bool = False  # An unknown name is refused, instead of reaching the default.
    separate_reasoning: bool = False  # Also for requests that use no chat option.
    allowed_origins: tuple[str, ...] = ()  # Beyond this machine's. `*` stands for any text.
    allowed_hosts: tuple[str, ...] = ()


class CacheUse(msgspec.Struct, frozen=True):
    """The fullest page pool of a model, and what reusing prefixes has saved since the load."""

    pages: int
    running_pages: int  # Held by unfinished requests.
    kept_pages: int  # Kept for reuse, and given up when room is needed.
    prompt_tokens: int
    reused_tokens: int  # Of `prompt_tokens`.


class ServedModel(msgspec.Struct, frozen=True):
    name: str
    quant: str
    context: int
    peak_bytes: int  # Planned, with a full cache, and without the process's own.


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
    parallel: int = 0  # The most that can run at once; 0 without a model.
    cache: CacheUse | None = None
    models: tuple[ServedModel, ...] = ()


class ServedRequest(msgspec.Struct):
    """One finished request, without its text."""

    time_s: float  # Unix time of its arrival.
    route: str
    status: int = 499  # The HTTP status, or 499 when the client left first.
    seconds: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_token_s: float | None = None  # From when it first had a seat.
    decode_tps: float = 0.0
    error: str = ""
    model: str = ""

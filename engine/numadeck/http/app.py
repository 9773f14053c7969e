"""The routes."""

import time
from collections.abc import Callable
from datetime import UTC, datetime

import psutil
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from numadeck.http import failures
from numadeck.http.bodies import Body
from numadeck.http.dialects import Json, dialect_of
from numadeck.http.exchange import Answer, ModelRoute, Serving
from numadeck.http.failures import ApiError, as_api_error, json_response
from numadeck.http.guard import Guard, origin_pattern
from numadeck.http.protocols import anthropic, asking, completions, ollama, responses, vectors
from numadeck.http.refusals import CountRefusals

_WORK: dict[str, tuple[type[Body], Answer]] = {
    "/v1/chat/completions": (asking.ChatBody, completions.chat),
    "/v1/completions": (asking.CompletionBody, completions.complete),
    "/v1/embeddings": (vectors.EmbeddingBody, vectors.embed),
    "/v1/rerank": (vectors.RerankBody, vectors.rerank),
    "/v1/responses": (responses.ResponseBody, responses.respond),
    "/v1/messages": (anthropic.MessageBody, anthropic.message),
    "/v1/messages/count_tokens": (anthropic.CountBody, anthropic.count_tokens),
    "/api/chat": (ollama.OllamaChatBody, ollama.chat),
    "/api/generate": (ollama.GenerateBody, ollama.generate),
    "/api/embed": (ollama.EmbedBody, ollama.embed),
    "/api/show": (ollama.ShowBody, ollama.show),
}


def build_app(serving: Serving, is_loopback: bool) -> Starlette:
    """Routes that are plain functions run on threads, since listing the library reads the disk."""
    started, switchboard = int(time.time()), serving.switchboard

    def listed() -> list[Json]:
        """With Anthropic's fields beside OpenAI's."""
        about = {"object": "model", "type": "model", "created": started, "owned_by": "numadeck"}
        about["created_at"] = datetime.fromtimestamp(started, UTC).isoformat()
        contexts = {runner.name: runner.context for runner in serving.models.runners}
        return [
            {"id": name, "display_name": name, **about, "max_model_len": contexts.get(name)}
            for name in switchboard.offers()
        ]

    def model(request: Request) -> Json:
        for entry in listed():
            if entry["id"] == request.path_params["name"]:
                return entry
        raise ApiError(404, "model_not_found", "No model of that name is loaded.", "model")

    def health(request: Request) -> Json:
        is_ready = any(runner.failure is None for runner in serving.models.runners)
        if not (is_ready or serving.options.library):
            raise failures.no_model()
        return {"status": "ok"}

    queries: dict[str, Callable[[Request], Json]] = {
        "/v1/models": lambda _: {"object": "list", "data": listed(), "has_more": False},
        "/v1/models/{name:path}": model,
        "/api/tags": lambda _: ollama.tags(switchboard),
        "/api/ps": lambda _: ollama.running(switchboard),
        "/api/version": lambda _: ollama.VERSION,
        "/health": health,
    }
    routes = [
        *(
            Route(path, ModelRoute(serving, *work), methods=["POST"])
            for path, work in _WORK.items()
        ),
        *(
            Route(path, lambda request, ask=ask: json_response(ask(request)))
            for path, ask in queries.items()
        ),
        Route("/metrics", lambda _: _metrics(serving)),
    ]
    pages = origin_pattern(serving.options)
    return Starlette(
        routes=routes,
        middleware=[
            Middleware(
                CORSMiddleware, allow_origin_regex=pages, allow_methods=["*"], allow_headers=["*"]
            ),
            Middleware(CountRefusals, serving.log, _WORK.keys()),
            Middleware(Guard, serving.options, is_loopback),
        ],
        exception_handlers=dict.fromkeys((HTTPException, ApiError, Exception), _failure),
    )


def _metrics(serving: Serving) -> Response:
    runners = serving.models.runners
    running, waiting = serving.admission.count(runners)
    caches = {runner.name: use for runner in runners if (use := runner.cache_use)}

    def by_model(field: str) -> dict[str, float]:
        return {name: getattr(use, field) for name, use in caches.items()}

    text = serving.log.exposition(
        {
            "model_loaded": ("Whether a model is loaded.", int(bool(runners))),
            "requests_running": ("Requests on the models now.", running),
            "requests_waiting": ("Requests in the queue.", waiting),
            "resident_bytes": ("The process's memory.", psutil.Process().memory_info().rss),
            "cache_pages": ("Pages in the fullest pool of the KV cache.", by_model("pages")),
            "cache_pages_running": ("Those that running requests hold.", by_model("running_pages")),
            "cache_pages_kept": ("Those that are kept for reuse.", by_model("kept_pages")),
        }
    )
    return Response(text, media_type="text/plain; version=0.0.4")


async def _failure(request: Request, error: Exception) -> Response:
    dialect = dialect_of(path := request.scope["path"])
    if not isinstance(error, HTTPException):
        return dialect.refusal(as_api_error(error))
    message = f"{error.detail}: {request.method} {path:.200}."
    failure = ApiError(error.status_code, error.detail.lower().replace(" ", "_"), message)
    return json_response(dialect.error(failure), failure.status, error.headers)

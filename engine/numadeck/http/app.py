"""The routes."""

import time

import psutil
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from numadeck.http import answers, bodies
from numadeck.http.exchange import ModelRoute, Serving
from numadeck.http.failures import ApiError, as_api_error, json_response
from numadeck.http.guard import LOOPBACK_ORIGIN, Guard
from numadeck.http.refusals import CountRefusals


def build_app(serving: Serving, api_key: str, is_loopback: bool) -> Starlette:
    started = int(time.time())

    def listed() -> list[answers.Json]:
        about = {"object": "model", "created": started, "owned_by": "numadeck"}
        return [
            {"id": runner.preview.name, **about, "max_model_len": runner.context}
            for runner in serving.models.runners
        ]

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": listed()})

    async def model(request: Request) -> Response:
        for entry in listed():
            if entry["id"] == request.path_params["name"]:
                return json_response(entry)
        raise ApiError(404, "model_not_found", "No model of that name is loaded.", "model")

    async def health(request: Request) -> Response:
        serving.require_runner()
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        running, waiting = serving.admission.count(serving.models.runners)
        gauges = {
            "model_loaded": ("Whether a model is loaded.", int(bool(listed()))),
            "requests_running": ("Requests on the model now.", running),
            "requests_waiting": ("Requests in the queue.", waiting),
            "resident_bytes": ("The process's memory.", psutil.Process().memory_info().rss),
        }
        if (runner := serving.models.find()) and (cache := runner.cache_use):
            gauges |= {
                "cache_pages": ("Pages in the fullest pool of the KV cache.", cache.pages),
                "cache_pages_running": ("Those that running requests hold.", cache.running_pages),
                "cache_pages_kept": ("Those that are kept for reuse.", cache.kept_pages),
            }
        return Response(serving.log.exposition(gauges), media_type="text/plain; version=0.0.4")

    work = {
        "/v1/chat/completions": ModelRoute(serving, bodies.ChatBody, answers.chat),
        "/v1/completions": ModelRoute(serving, bodies.CompletionBody, answers.complete),
        "/v1/embeddings": ModelRoute(serving, bodies.EmbeddingBody, answers.embed),
    }
    routes = [
        *(Route(path, route, methods=["POST"]) for path, route in work.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/health", health),
        Route("/metrics", metrics),
    ]
    local_pages = Middleware(
        CORSMiddleware, allow_origin_regex=LOOPBACK_ORIGIN, allow_methods=["*"], allow_headers=["*"]
    )
    return Starlette(
        routes=routes,
        middleware=[
            local_pages,
            Middleware(CountRefusals, serving.log, work.keys()),
            Middleware(Guard, api_key, is_loopback),
        ],
        exception_handlers=dict.fromkeys((HTTPException, ApiError, Exception), _failure),
    )


async def _failure(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return as_api_error(error).response()
    message = f"{error.detail}: {request.method} {request.scope['path']:.200}."
    failure = ApiError(error.status_code, error.detail.lower().replace(" ", "_"), message)
    return json_response(failure.body, failure.status, error.headers)

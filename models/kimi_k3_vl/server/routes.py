"""The routes, their key, and the form of their errors."""

import json
import secrets
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from kimi_k3_vl.errors import GenerationError, RequestError
from kimi_k3_vl.server import access
from kimi_k3_vl.server.api import chat, completions, messages, protocol, responses, tokens
from kimi_k3_vl.server.endpoint import Endpoint, Handler
from kimi_k3_vl.server.errors import ApiError
from kimi_k3_vl.server.service import Service

GENERATING: dict[str, Handler] = {
    "/v1/completions": completions.create,
    "/v1/chat/completions": chat.create,
    "/v1/responses": responses.create,
    "/v1/messages": messages.create,
}
COUNTING: dict[str, Handler] = {
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/v1/messages/count_tokens": messages.count_tokens,
}

_ROUTES = {*GENERATING, *COUNTING, "/health", "/metrics", "/v1/models", "/tokenizer_info"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def create_app(service: Service) -> ASGIApp:
    app, settings = create_monitoring_app(service), service.settings
    card = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kimi-k3",
        "max_model_len": service.engine.capacity.max_seq_len,
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return _json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return _json_response(card)

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return _json_response(tokens.info(service))

    for path, handler in (GENERATING | COUNTING).items():
        endpoint: Any = Endpoint(service, handler, generates=path in GENERATING)
        app.add_route(path, endpoint, methods=["POST"])

    stack = app if settings.api_key is None else _with_key(app, settings.api_key)
    if settings.allowed_origins:
        stack = CORSMiddleware(
            stack,
            allow_origins=settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[*access.ID_HEADERS, "retry-after"],
        )
    return access.AccessLog(stack, service.thread.metrics.responses, _route_of)


def create_monitoring_app(service: Service) -> FastAPI:
    """The routes of probes and scrapes."""
    app = FastAPI(openapi_url=None)

    async def respond(http: Request, error: Exception) -> Response:
        return _error_response(http.scope, error)

    for kind in (RequestError, GenerationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)

    @app.get("/health")
    async def health() -> Response:
        if service.thread.failure:
            raise ApiError(503, str(service.thread.failure))
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(service.thread.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return app


def _with_key(app: ASGIApp, api_key: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        headers, target = Headers(scope=scope), app
        scheme, _, token = headers.get("authorization", "").partition(" ")
        keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        if scope["path"] != "/health" and not any(
            secrets.compare_digest(key.strip().encode("latin-1"), api_key.encode()) for key in keys
        ):
            message = "send this server's API key as a bearer token, or in x-api-key"
            target = _error_response(scope, ApiError(401, message, code="invalid_api_key"))
        await target(scope, receive, send)

    return guarded


def _route_of(path: str) -> str:
    if path.startswith("/v1/models/"):
        return "/v1/models/{name}"
    return path if path in _ROUTES else "other"


def _error_response(scope: Scope, error: Exception) -> Response:
    failure = access.record(scope, error)
    api = messages if scope["path"].startswith("/v1/messages") else protocol
    response = _json_response(api.error_body(failure), failure.status)
    response.headers.update(_ERROR_HEADERS.get(failure.status, {}))
    return response


def _json_response(content: Any, status: int = 200) -> Response:
    """The text is escaped to ASCII, because a client's may hold lone surrogates."""
    return Response(json.dumps(content), status, media_type="application/json")

"""The routes, and the HTTP server around them."""

import asyncio
import secrets
import socket
import time

import uvicorn
from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kimi_k3_vl.runner.chat import Chats
from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.server import errors
from kimi_k3_vl.server.api import chat
from kimi_k3_vl.server.api.completions import create_completion
from kimi_k3_vl.server.api.protocol import Service
from kimi_k3_vl.server.async_engine import EngineThread
from kimi_k3_vl.server.errors import ApiError, json_response

_FAILED_SECONDS = 1  # how long /health reports a failure, and clients then have to read their error


def create_app(service: Service, api_key: str | None = None) -> FastAPI:
    async def check_key(http: Request) -> None:
        if api_key is None or http.scope["path"] == "/health":
            return
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(key.strip().encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not matches:
            message = "the Authorization header must be Bearer and this server's API key"
            raise ApiError(401, message, code="invalid_api_key")

    app = FastAPI(openapi_url=None, dependencies=[Depends(check_key)])
    errors.install(app)
    card = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kimi-k3",
        "max_model_len": service.thread.engine.capacity.max_seq_len,
    }

    @app.get("/health")
    async def health() -> Response:
        if service.thread.failure:
            raise ApiError(503, str(service.thread.failure))
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(service.thread.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return json_response(card)

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await create_completion(service, http)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await chat.create_chat_completion(service, http)

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        return await chat.tokenize(service, http)

    return app


def bind(host: str, port: int) -> socket.socket:
    """Claims the port without listening, so a taken one is found before the weights load."""
    if not 0 <= port <= 65535:
        raise ValueError(f"the port must be from 0 to 65535, not {port}")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, proto, _, address = min(addresses, key=lambda a: a[0] != socket.AF_INET)
        listener = socket.socket(family, kind, proto)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


class Server:
    """Serves one engine until it is stopped or the engine fails."""

    def __init__(
        self,
        engine: Engine,
        model_name: str,
        api_key: str | None = None,
        fixed_sampling: bool = False,
        max_queue_size: int = 1024,
        stall_timeout: float = 25,
    ) -> None:
        thread = EngineThread(engine, max_queue_size, stall_timeout)
        self.service = Service(thread, model_name, Chats(engine), fixed_sampling)
        config = uvicorn.Config(create_app(self.service, api_key), log_config=None, lifespan="off")
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        try:
            asyncio.run(self._serve(listener))
        finally:
            self.service.thread.stop()

    def stop(self) -> None:
        """Stops taking connections. `run` returns when the open requests have finished."""
        self._http.should_exit = True

    async def _serve(self, listener: socket.socket) -> None:
        http = asyncio.create_task(self._http.serve([listener]))
        engine = asyncio.create_task(self.service.thread.run())
        await asyncio.wait([http, engine], return_when=asyncio.FIRST_COMPLETED)
        if not http.done():
            engine.result()
            await asyncio.wait([http], timeout=_FAILED_SECONDS)
            self.stop()
            await asyncio.wait([http], timeout=_FAILED_SECONDS)
        if http.done():
            http.result()

"""The routes, and the HTTP server around them."""

import socket
import time

import uvicorn
from fastapi import FastAPI, Request, Response

from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.server import errors
from kimi_k3_vl.server.completions import create_completion
from kimi_k3_vl.server.engine_thread import EngineThread
from kimi_k3_vl.server.errors import ApiError, json_response
from kimi_k3_vl.server.protocol import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    errors.install(app)
    card = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "kimi-k3",
        "max_model_len": service.thread.engine.limits.max_seq_len,
    }

    @app.get("/health")
    async def health() -> Response:
        if service.thread.failure:
            raise ApiError(503, str(service.thread.failure))
        return Response()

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

    def __init__(self, engine: Engine, model_name: str) -> None:
        self.service = Service(EngineThread(engine, on_failure=self.stop), model_name)
        config = uvicorn.Config(create_app(self.service), log_config=None, lifespan="off")
        self._http = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        try:
            self._http.run([listener])
        finally:
            self.service.thread.stop()

    def stop(self) -> None:
        """Stops taking connections. `run` returns when the open requests have finished."""
        self._http.should_exit = True

"""The HTTP server around the routes: its sockets, its connections and its end."""

import asyncio
import contextlib
import socket
import threading
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.server.errors import ApiError
from kimi_k3_vl.server.routes import create_app, create_monitoring_app
from kimi_k3_vl.server.service import Service
from kimi_k3_vl.server.settings import ServerSettings

_FAILED_SECONDS = 1  # /health reports a failure for this long, and clients get as long to read it.
_HEADER_SECONDS = 10  # A request that begins at the end of a keep-alive has this long for its head.
_UNREAD_SECONDS = 300  # The kernel drops a connection whose client has read nothing for this long.
_POLL_SECONDS = 0.1


def bind(host: str, port: int) -> socket.socket:
    """Claims the port without listening, so a taken one is found before the weights load."""
    if not 0 <= port <= 65535:
        raise ValueError(f"the port must be from 0 to 65535, not {port}")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, proto, _, address = min(addresses, key=lambda a: a[0] != socket.AF_INET)
        listener = socket.socket(family, kind, proto)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_SECONDS * 1000)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener


class Server:
    """Serves one engine until it is stopped or the engine fails."""

    def __init__(self, engine: Engine, model_name: str, settings: ServerSettings) -> None:
        self.service = Service(engine, model_name, settings)
        self._api = _Uvicorn(create_app(self.service), settings)
        self._monitoring = _Uvicorn(create_monitoring_app(self.service), settings)
        self._stopping = threading.Event()

    def run(self, listener: socket.socket, metrics_listener: socket.socket | None = None) -> None:
        try:
            asyncio.run(self._serve(listener, metrics_listener))
        finally:
            self.service.pools.close()
            self.service.thread.stop()

    def stop(self) -> None:
        """Stops taking connections. `run` returns once the open requests have drained."""
        self._api.should_exit = True
        self._stopping.set()

    async def _serve(self, listener: socket.socket, metrics_listener: socket.socket | None) -> None:
        servers = [asyncio.create_task(self._api.serve([listener]))]
        if metrics_listener:
            servers.append(asyncio.create_task(self._monitoring.serve([metrics_listener])))
        engine = asyncio.create_task(self.service.thread.run())
        first = asyncio.FIRST_COMPLETED
        done: set[asyncio.Task[None]] = set()
        while not (done or self._stopping.is_set()):
            done, _ = await asyncio.wait([*servers, engine], timeout=_POLL_SECONDS)
        timeout = _FAILED_SECONDS if engine.done() else self.service.settings.shutdown_timeout
        running = [task for task in (*servers, engine) if not task.done()]
        if engine.done() or not done:
            await asyncio.wait(running, timeout=timeout, return_when=first)
        self._api.should_exit = self._monitoring.should_exit = True
        for interrupt in list(self.service.interrupts):
            interrupt(ApiError(503, "the server is shutting down", code="shutting_down"))
        await asyncio.wait(servers, timeout=_FAILED_SECONDS)
        for task in (*servers, engine):
            if task.done():
                task.result()


class _Uvicorn(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        config = uvicorn.Config(
            app,
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=settings.keep_alive_timeout,
        )
        super().__init__(config)

    def capture_signals(self) -> Any:
        """Signals belong to the command, which must see them even when this loop has ended."""
        return contextlib.nullcontext()


class _Protocol(H11Protocol):
    """Closes a connection that has no whole request head in time.

    uvicorn's own timer starts only after a reply, and any byte cancels it.
    """

    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._expect_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def _expect_request(self) -> None:
        def close_if_idle() -> None:
            if self.cycle is None or self.cycle.response_complete:
                self.transport.close()

        self._deadline = self.loop.call_later(
            self.timeout_keep_alive + _HEADER_SECONDS, close_if_idle
        )

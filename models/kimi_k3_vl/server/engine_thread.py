"""Runs the engine on a thread of its own and hands its tokens to the event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from starlette.requests import ClientDisconnect

from kimi_k3_vl.runner.engine import Engine
from kimi_k3_vl.runner.request import GenerationError, Request, Token

logger = logging.getLogger(__name__)

Listener = Callable[[Token | Exception], None]


class EngineThread:
    def __init__(self, engine: Engine, on_failure: Callable[[], None] = lambda: None) -> None:
        self.engine, self._on_failure = engine, on_failure
        self.failure: GenerationError | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Request, Listener] = {}  # touched by the engine's thread only
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    async def generate(
        self, requests: Sequence[Request], disconnected: Callable[[], Awaitable[None]]
    ) -> AsyncGenerator[tuple[int, list[Token]], None]:
        """Yields a request's index and its new tokens, `stream_interval` at a time after the first.

        The requests are aborted when one fails, `disconnected` returns, or the generator is closed.
        """
        loop = asyncio.get_running_loop()
        results: asyncio.Queue[tuple[int, Token | Exception]] = asyncio.Queue()

        def deliver(index: int, result: Token | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(results.put_nowait, (index, result))

        async def watch() -> None:
            await disconnected()
            self._jobs.put(partial(self._abort, requests))
            deliver(0, ClientDisconnect())

        self._jobs.put(partial(self._add, requests, deliver))
        watcher = asyncio.create_task(watch())
        interval = self.engine.options.stream_interval
        held: list[list[Token]] = [[] for _ in requests]
        started, unfinished = set(), len(requests)
        try:
            while unfinished:
                index, result = await results.get()
                if not isinstance(result, Token):
                    raise result
                held[index].append(result)
                unfinished -= bool(result.finish_reason)
                if result.finish_reason or index not in started or len(held[index]) >= interval:
                    started.add(index)
                    tokens, held[index] = held[index], []
                    yield index, tokens
        finally:
            watcher.cancel()
            self._jobs.put(partial(self._abort, requests))

    def _add(
        self, requests: Sequence[Request], deliver: Callable[[int, Token | Exception], None]
    ) -> None:
        if self.failure:
            return deliver(0, self.failure)
        for index, request in enumerate(requests):
            self._listeners[request] = partial(deliver, index)
            self.engine.add(request)

    def _abort(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if self._listeners.pop(request, None):
                self.engine.abort(request)

    def _serve(self) -> None:
        while True:
            if self._listeners and self._jobs.empty():
                self._step()
            elif job := self._jobs.get():
                job()
            else:
                return

    def _step(self) -> None:
        try:
            results = self.engine.step()
        except Exception as error:
            logger.exception("the engine failed")
            self.failure = GenerationError(f"the engine failed: {error}")
            for listener in self._listeners.values():
                listener(self.failure)
            self._listeners.clear()
            return self._on_failure()
        for request, result in results:
            self._listeners[request](result)
            if not isinstance(result, Token) or result.finish_reason:
                del self._listeners[request]

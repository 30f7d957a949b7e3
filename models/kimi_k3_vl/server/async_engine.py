"""Runs the engine on a thread of its own and hands its tokens to the event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from kimi_k3_vl.errors import GenerationError, RequestError
from kimi_k3_vl.layers import heartbeat
from kimi_k3_vl.runner.engine import Engine, Results
from kimi_k3_vl.runner.request import Request, Token
from kimi_k3_vl.server.errors import ApiError
from kimi_k3_vl.server.metrics import Metrics, Timing

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2

Updates = AsyncGenerator[tuple[int, list[Token]], None]
# An inbox is unbounded, so that no reader can hold up a step.
_Inbox = asyncio.Queue[tuple[int, Token | Exception]]


@dataclass(frozen=True)
class _Open:
    inbox: _Inbox
    index: int
    timing: Timing


class EngineThread:
    """Only `_serve` runs on the engine's thread. The rest belongs to the event loop."""

    def __init__(self, engine: Engine, max_queue_size: int, stall_timeout: float) -> None:
        self.engine, self.metrics = engine, Metrics(engine)
        self.failure: GenerationError | None = None
        self._max_queue_size, self._stall_timeout = max_queue_size, stall_timeout
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: dict[Request, _Open] = {}
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._beats = 0

    async def run(self) -> None:
        """Starts the thread, and returns if the engine fails or stalls."""
        self._loop = asyncio.get_running_loop()
        self._thread.start()
        ranks, seen, quiet = self.engine.worker.ranks, None, 0.0
        while not self.failure:
            await asyncio.sleep(_POLL_SECONDS)
            # A long step is no stall: each layer makes exchanges, and other long work has beats.
            progress = self._beats, ranks.exchanges
            quiet = quiet + _POLL_SECONDS if self.engine.in_step and progress == seen else 0.0
            seen = progress
            if reason := ranks.failure():
                self._fail(reason)
            elif quiet >= self._stall_timeout:
                self._fail(f"a rank has stalled for {self._stall_timeout:g} s")

    def stop(self) -> None:
        self._jobs.put(None)
        if self._thread.is_alive() and not self.failure:  # A stalled step may never return.
            self._thread.join(self._stall_timeout)

    def check_room(self, count: int) -> None:
        """Refuses a call unless all `count` of its requests fit in the batch and the queue."""
        if self.failure:
            raise ApiError(503, str(self.failure))
        room = self.engine.capacity.slots + self._max_queue_size
        if count > room:
            rule = f"max_batch_size and --max_queue_size allow {room} in all"
            raise RequestError(f"prompts times n is {count}, but {rule}", "n")
        if len(self._open) + count > room:
            self.metrics.refused.inc()
            message = f"the queue of {self._max_queue_size} requests is full; try again later"
            raise ApiError(429, message, code="queue_full")

    @asynccontextmanager
    async def generate(self, requests: Sequence[Request]) -> AsyncIterator[Updates]:
        """Queues the requests, or refuses them. Leaving the block aborts those that are unfinished.

        An update is a request's index and its new tokens, `stream_interval` at a time.
        """
        self.check_room(len(requests))
        inbox = _Inbox()
        for index, request in enumerate(requests):
            self._open[request] = _Open(inbox, index, Timing(time.monotonic()))
        self._jobs.put(partial(_each, self.engine.add, requests))
        try:
            async with aclosing(self._updates(len(requests), inbox)) as updates:
                yield updates
        finally:
            self._abort(requests)

    async def _updates(self, count: int, inbox: _Inbox) -> Updates:
        interval = self.engine.options.stream_interval
        held: list[list[Token]] = [[] for _ in range(count)]
        started, unfinished = set(), count
        while unfinished:
            if not inbox.empty():
                await asyncio.sleep(0)  # A reader that is catching up takes turns with the others.
            index, result = await inbox.get()
            if not isinstance(result, Token):
                raise result
            held[index].append(result)
            unfinished -= bool(result.finish_reason)
            if result.finish_reason or index not in started or len(held[index]) >= interval:
                started.add(index)
                tokens, held[index] = held[index], []
                yield index, tokens

    def _abort(self, requests: Sequence[Request]) -> None:
        if requests := [request for request in requests if self._open.pop(request, None)]:
            self.metrics.finished.labels("abort").inc(len(requests))
            self._jobs.put(partial(_each, self.engine.abort, requests))

    def _deliver(self, results: Results) -> None:
        for request, result in results:
            if entry := self._open.get(request):
                self.metrics.observe(request, result, entry.timing)
                entry.inbox.put_nowait((entry.index, result))
                if not isinstance(result, Token) or result.finish_reason:
                    del self._open[request]

    def _fail(self, reason: str) -> None:
        if not self.failure:
            self.failure = GenerationError(f"the engine failed: {reason}")
            logger.critical("%s", self.failure)
            self._deliver([(request, self.failure) for request in self._open])

    def _serve(self) -> None:
        def post(function: Callable[[Any], None], argument: Any) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(function, argument)

        def beat() -> None:
            self._beats += 1

        heartbeat.listen(beat)
        try:
            while not self.failure:
                if not self.engine.scheduler.idle and self._jobs.empty():
                    post(self._deliver, self.engine.step())
                    heartbeat.beat()
                elif job := self._jobs.get():
                    job()
                else:
                    return
        except Exception as error:
            logger.exception("a step failed")
            post(self._fail, str(error))


def _each(action: Callable[[Request], None], requests: Sequence[Request]) -> None:
    for request in requests:
        action(request)

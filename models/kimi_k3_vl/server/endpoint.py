"""Takes a POST from its upload to the end of its reply, and frees what it held however it ends."""

import asyncio
import io
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from kimi_k3_vl.runner.request import Token
from kimi_k3_vl.server import access, body
from kimi_k3_vl.server.api.protocol import Generation, Json
from kimi_k3_vl.server.async_engine import Updates
from kimi_k3_vl.server.errors import Failure
from kimi_k3_vl.server.memory import Lease
from kimi_k3_vl.server.service import Call, Service

_HEARTBEAT_SECONDS = 10.0
_INLINE_SIZE = 1024  # A reply with more tokens and logprobs than this is rendered on a thread.

Handler = Callable[[Call], Awaitable[Generation | Json]]


class Endpoint:
    """An ASGI application. `handler` gives either a generation to run or the answer itself."""

    def __init__(self, service: Service, handler: Handler, generates: bool) -> None:
        self._service, self._handler, self._generates = service, handler, generates

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, stream = self._service, None
        if self._generates:
            service.thread.check_room(1)  # A full queue is found before the upload.
        try:
            with Lease(service.prompts) as prompts:
                async with _interruptible(service) as watch:
                    result = await self._prepare(Request(scope, receive), prompts, watch)
                    if isinstance(result, Generation) and result.stream:
                        async with service.thread.generate(result.requests) as updates:
                            stream = _EventStream(send, result)
                            return await self._stream(stream, result, updates)
                    text = await self._whole(result)
                await Response(text, media_type="application/json")(scope, receive, send)
        except Exception as error:
            if stream is None:
                raise
            await stream.fail(access.record(scope, error))

    async def _prepare(
        self, http: Request, prompts: Lease, watch: Callable[[Receive], None]
    ) -> Generation | Json:
        with Lease(self._service.uploads) as upload:
            data = await body.receive(http, upload, self._service.settings.upload_timeout)
            watch(http.receive)
            return await self._handler(Call(self._service, data, upload, prompts))

    async def _whole(self, result: Generation | Json) -> str:
        if not isinstance(result, Generation):
            size = sum(len(value) for value in result.values() if isinstance(value, list))
            return await self._render(size, lambda dumps: dumps(result))
        replies: list[list[Token]] = [[] for _ in result.requests]
        async with self._service.thread.generate(result.requests) as updates:
            async for index, tokens in updates:
                replies[index] += tokens
        size = sum(map(len, replies)) * (1 + (result.requests[0].params.logprobs or 0))
        return await self._render(size + result.echoed, lambda dumps: dumps(result.whole(replies)))

    async def _stream(self, stream: "_EventStream", result: Generation, updates: Updates) -> None:
        async def write(size: int, events: Callable[[], Iterable[Json]]) -> None:
            await stream.write(
                await self._render(size, lambda dumps: stream.encode(events(), dumps))
            )

        started = set()
        async with stream.opened():
            await write(result.echoed, result.opening)
            async for index, tokens in updates:
                size = 0 if index in started else result.echoed
                started.add(index)
                await write(size, partial(result.events, index, tokens))
            await write(result.echoed, result.closing)
        await stream.end()

    async def _render(self, size: int, render: Callable[[Callable[[Json], str]], str]) -> str:
        if size <= _INLINE_SIZE:
            return render(json.dumps)
        return await self._service.pools.run("replies", size, partial(render, _dumps_in_turns))


class _EventStream:
    """Server-sent events, with a comment whenever a proxy could take the stream for idle."""

    def __init__(self, send: Send, generation: Generation) -> None:
        self._send, self._generation, self._written = send, generation, time.monotonic()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # Without this, nginx holds events back.
        ]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        heartbeat = asyncio.create_task(self._beat())
        try:
            yield
        finally:
            heartbeat.cancel()

    async def write(self, text: str, more: bool = True) -> None:
        if text or not more:
            self._written = time.monotonic()
            message = {"type": "http.response.body", "body": text.encode(), "more_body": more}
            await self._send(message)

    async def end(self, events: Iterable[Json] = ()) -> None:
        done = "" if self._generation.named_events else "data: [DONE]\n\n"
        await self.write(self.encode(events, json.dumps) + done, more=False)

    async def fail(self, failure: Failure) -> None:
        """The status has already gone out, so the failure is an event."""
        await self.end(self._generation.failed(failure))

    def encode(self, events: Iterable[Json], dumps: Callable[[Json], str]) -> str:
        if self._generation.named_events:
            return "".join(f"event: {event['type']}\ndata: {dumps(event)}\n\n" for event in events)
        return "".join(f"data: {dumps(event)}\n\n" for event in events)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._written + _HEARTBEAT_SECONDS - time.monotonic())
            if time.monotonic() >= self._written + _HEARTBEAT_SECONDS:
                await self.write(": keep-alive\n\n")


@asynccontextmanager
async def _interruptible(service: Service) -> AsyncIterator[Callable[[Receive], None]]:
    """A cancel scope that raises the error of whoever interrupts it.

    A shutdown can interrupt it, and so can a disconnect once the yielded function has been called.
    """
    errors: list[Exception] = []
    watchers: list[asyncio.Task[None]] = []

    def interrupt(error: Exception) -> None:
        errors.append(error)
        if not scope.expired():
            scope.reschedule(0)

    async def watch(receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        interrupt(ClientDisconnect())

    try:
        async with asyncio.timeout(None) as scope:
            service.interrupts.add(interrupt)
            yield lambda receive: watchers.append(asyncio.create_task(watch(receive)))
    except TimeoutError:
        if not errors:
            raise
        raise errors[0] from None
    finally:
        service.interrupts.discard(interrupt)
        for watcher in watchers:
            watcher.cancel()


def _dumps_in_turns(content: Json) -> str:
    """`json.dumps` holds the GIL until it is done. This is slower, but lets other threads run."""
    text = io.StringIO()
    text.writelines(json.JSONEncoder().iterencode(content))
    return text.getvalue()

"""ASGI middleware that gives each request an id, and logs and counts how it ended."""

import logging
import re
import time
import uuid
from collections.abc import Callable

from prometheus_client import Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kimi_k3_vl.server.errors import Failure, describe

logger = logging.getLogger(__name__)

ID_HEADERS = ("x-request-id", "request-id")  # Anthropic's clients read the second.

_FAILURE = "kimi_k3.failure"
_ID = re.compile(r"[!-~]{1,128}")
_QUIET_ROUTES = ("/health", "/metrics")


def record(scope: Scope, error: Exception) -> Failure:
    """Keeps what went wrong for the request's line in the log."""
    scope[_FAILURE] = describe(error)
    return scope[_FAILURE]


class AccessLog:
    """A path is the client's text, so `route_of` gives the name that is logged and counted."""

    def __init__(self, app: ASGIApp, responses: Counter, route_of: Callable[[str], str]) -> None:
        self._app, self._responses, self._route_of = app, responses, route_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = Headers(scope=scope).get(ID_HEADERS[0], "")
        request_id = given if _ID.fullmatch(given) else uuid.uuid4().hex
        status, start = 500, time.monotonic()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                ids = [(name.encode(), request_id.encode()) for name in ID_HEADERS]
                message = {**message, "headers": [*message.get("headers", ()), *ids]}
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:  # Starlette raises an unexpected error again after its answer.
            if _FAILURE not in scope:
                record(scope, error)
        route, failure = self._route_of(scope["path"]), scope.get(_FAILURE)
        status = failure.status if failure else status
        self._responses.labels(route, status).inc()
        if route not in _QUIET_ROUTES:
            level = logging.ERROR if status >= 500 else logging.WARNING if failure else logging.INFO
            cause, seconds = f": {failure.cause}" if failure else "", time.monotonic() - start
            logger.log(
                level, "request %s %s %d in %.3f s%s", request_id, route, status, seconds, cause
            )

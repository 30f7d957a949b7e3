"""Every failure as an OpenAI error body."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kimi_k3_vl.errors import GenerationError, RequestError


class ApiError(RequestError):
    """A refusal whose status is not 400, or that has a code."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, param)
        self.status, self.code = status, code


def json_response(content: Any, status: int = 200) -> Response:
    """Escaped to ASCII, because client text may hold lone surrogates, which UTF-8 cannot."""
    return Response(json.dumps(content), status, media_type="application/json")


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body."""
    status, message, param, code = 400, str(error), None, None
    match error:
        case ApiError():
            status, param, code = error.status, error.param, error.code
        case RequestError():
            param = error.param
        case ValidationError():
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"])) or None
            rule = first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                rule = "unknown or not supported"
            message = f"{param}: {rule}" if param else rule
        case HTTPException():
            status, message = error.status_code, error.detail
        case ClientDisconnect():
            status, message = 499, "the client disconnected"
        case GenerationError():
            status = 500
        case _:
            status, message = 500, "internal error; see the server's log"
    kind = "rate_limit_error" if status == 429 else "invalid_request_error"
    kind = "server_error" if status >= 500 else kind
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def install(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        status, body = describe(error)
        response = json_response(body, status)
        if status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        elif status == 429:
            response.headers["Retry-After"] = "1"
        return response

    # Starlette logs the traceback only of what reaches the handler for Exception itself.
    expected = (RequestError, ValidationError, HTTPException, ClientDisconnect, GenerationError)
    for kind in (*expected, Exception):
        app.add_exception_handler(kind, respond)

"""What a client and the log are told of a failure, whichever API it is in."""

import traceback
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kimi_k3_vl.errors import ContextLengthError, GenerationError, RequestError


class ApiError(RequestError):
    """A refusal whose status is not 400, or that has a code."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        cause: str | None = None,
    ) -> None:
        super().__init__(message, param, cause)
        self.status, self.code = status, code


@dataclass(frozen=True)
class Failure:
    status: int
    message: str  # This goes to the client.
    cause: str  # This goes to the log, so it holds none of the client's text.
    param: str | None = None
    code: str | None = None
    overflow: tuple[int, int] | None = None  # A prompt has this many tokens, and this limit.


def describe(error: Exception) -> Failure:
    """Also drops the error's traceback, whose frames would keep a body until a full collection."""
    failure = _failure(error)
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return failure


def _failure(error: Exception) -> Failure:
    match error:
        case ApiError():
            return Failure(error.status, str(error), error.cause, error.param, error.code)
        case ContextLengthError():
            code, overflow = "context_length_exceeded", (error.tokens, error.limit)
            return Failure(400, str(error), error.cause, error.param, code, overflow)
        case RequestError():
            return Failure(400, str(error), error.cause, error.param)
        case HTTPException():
            return Failure(error.status_code, error.detail, error.detail)
        case ClientDisconnect():
            return Failure(499, "the client disconnected", "the client disconnected")
        case GenerationError():
            # After a colon comes a library's message, which may quote a schema.
            return Failure(500, str(error), str(error).partition(":")[0])
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    return Failure(500, "internal error; see the server's log", f"{type(error).__name__}\n{frames}")

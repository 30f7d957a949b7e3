"""A request's body: its upload, and its parsing as JSON."""

import asyncio
import json
from typing import Any

from fastapi import Request

from kimi_k3_vl.chat.validation import count_values
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.server.errors import ApiError
from kimi_k3_vl.server.memory import Lease

MAX_BODY_BYTES = 64 << 20
VALUE_BYTES = 40  # A Python integer and its place in a list take this much.

_MAX_DIGITS = 400  # This covers every float. Converting an integer takes quadratic time.


async def receive(http: Request, lease: Lease, timeout: float) -> bytearray:
    data = bytearray()
    _check_size(int(http.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(timeout):
            async for piece in http.stream():
                _check_size(len(data) + len(piece))
                lease.take(len(piece))
                data += piece
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {timeout:g} s") from None
    return data


def parse(data: bytearray, lease: Lease) -> dict[str, Any]:
    """The JSON object, whatever the content type says, without its null fields. Empties `data`."""
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeDecodeError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    data.clear()
    try:
        values = count_values(text)
    except ValueError as error:
        raise ApiError(413, f"the body is too large: {error}", code="request_too_large") from None
    lease.take(values * VALUE_BYTES)
    try:
        # The parser gives up the GIL only inside hooks, so millions of numbers need them.
        body = json.loads(text, parse_int=_integer, parse_float=lambda digits: float(digits))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError(f"the body must be a JSON object, not {type(body).__name__}")
    return {key: value for key, value in body.items() if value is not None}


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"the body is larger than {MAX_BODY_BYTES} bytes"
        raise ApiError(413, message, code="request_too_large")


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ValueError(f"an integer has more than the limit of {_MAX_DIGITS} digits")
    return int(digits)

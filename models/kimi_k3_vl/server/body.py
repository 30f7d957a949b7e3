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
# The parser gives up the GIL only inside hooks, so millions of numbers need them. But a hook makes
# token ids four times slower to read, so up to this size, which takes 20 ms, integers get none.
_UNHOOKED_BYTES, _UNHOOKED_VALUES = 4 << 20, 1 << 18
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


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
    plain = len(data) <= _UNHOOKED_BYTES and not _has_long_digits(data)
    data.clear()
    try:
        values = count_values(text)
    except ValueError as error:
        raise ApiError(413, f"the body is too large: {error}", code="request_too_large") from None
    lease.take(values * VALUE_BYTES)
    try:
        integer = int if plain and values <= _UNHOOKED_VALUES else _integer
        body = json.loads(text, parse_int=integer, parse_float=lambda digits: float(digits))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError(f"the body must be a JSON object, not {type(body).__name__}")
    return {key: value for key, value in body.items() if value is not None}


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"the body is larger than {MAX_BODY_BYTES} bytes"
        raise ApiError(413, message, code="request_too_large")


def _has_long_digits(data: bytearray) -> bool:
    """Whether `_integer` could refuse anything. UTF-16 and UTF-32 put nulls between the digits."""
    return b"0" * _MAX_DIGITS in data.translate(_DIGITS_AS_ZEROS, b"\0")


def _integer(digits: str) -> int:
    if len(digits) > _MAX_DIGITS:
        raise ValueError(f"an integer has more than the limit of {_MAX_DIGITS} digits")
    return int(digits)

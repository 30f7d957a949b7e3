"""What the generating endpoints share: reading a body, sampling fields, usage and event streams."""

import dataclasses
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import Request as HttpRequest
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict
from starlette.requests import ClientDisconnect

from kimi_k3_vl.errors import GenerationError, RequestError
from kimi_k3_vl.runner.chat import Chats
from kimi_k3_vl.runner.request import Request, SamplingParams, Token
from kimi_k3_vl.server.async_engine import EngineThread, Updates
from kimi_k3_vl.server.errors import ApiError, describe

MAX_BODY_BYTES = 64 << 20

SAMPLING_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
SAMPLING_FIELDS.remove("return_generation_logits")


@dataclass(frozen=True)
class Service:
    """What an endpoint is given."""

    thread: EngineThread
    model_name: str
    chats: Chats
    fixed_sampling: bool = False  # whether chat takes only what Moonshot's own service does

    def check_model(self, name: str | None) -> None:
        """Clients that are given the checkpoint's path send that, so its last part counts too."""
        known = (self.model_name, self.thread.engine.directory.resolve().name)
        if name and name != self.model_name and name.rstrip("/").rpartition("/")[2] not in known:
            message = f"the model {name!r} does not exist; this server has {self.model_name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def generate(self, requests: Sequence[Request], http: HttpRequest) -> Updates:
        """Call it after the body has been read. A client that leaves aborts the requests."""
        return self.thread.generate(requests, partial(_disconnected, http))

    def prediction_details(self, requests: Sequence[Request]) -> dict[str, int]:
        """OpenAI's two counts of drafts, and the one more that gives an acceptance length."""
        if not self.thread.engine.capacity.drafting:
            return {}
        return {
            "accepted_prediction_tokens": sum(r.acceptance.accepted for r in requests),
            "rejected_prediction_tokens": sum(r.acceptance.rejected for r in requests),
            "prediction_cycles": sum(r.acceptance.cycles for r in requests),
        }


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    include_usage: bool = False
    continuous_usage_stats: bool = False


async def read_body(http: HttpRequest) -> dict[str, Any]:
    """The JSON object, whatever the content type says, without the fields that are null."""
    data, declared = bytearray(), int(http.headers.get("content-length", 0))
    async for piece in http.stream():
        data += piece
        if max(len(data), declared) > MAX_BODY_BYTES:
            raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError(f"the body must be a JSON object, not {type(body).__name__}")
    return {key: value for key, value in body.items() if value is not None}


def take_sampling_params(body: dict[str, Any], **defaults: Any) -> SamplingParams:
    """Removes the sampling fields from `body`."""
    given = {key: body.pop(key) for key in SAMPLING_FIELDS & body.keys()}
    return SamplingParams(**{"temperature": 1.0, **defaults, **given})


def usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": min(cached_tokens, prompt_tokens)},
    }


async def collect(updates: Updates, count: int) -> list[list[Token]]:
    """The whole reply of each of `count` requests."""
    replies: list[list[Token]] = [[] for _ in range(count)]
    async for index, tokens in updates:
        replies[index] += tokens
    return replies


def event_stream(chunks: AsyncGenerator[dict[str, Any], None]) -> StreamingResponse:
    """Server-sent events. The status has gone out by the time a request fails, so that is one."""

    async def events() -> AsyncIterator[str]:
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield f"data: {json.dumps(chunk)}\n\n"
        except ClientDisconnect:
            return
        except GenerationError as error:
            yield f"data: {json.dumps(describe(error)[1])}\n\n"
        yield "data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache"}
    return StreamingResponse(events(), media_type="text/event-stream", headers=headers)


async def _disconnected(http: HttpRequest) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass

"""`POST /v1/completions`."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fastapi import Request as HttpRequest
from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.request import Request, SamplingParams, Token
from kimi_k3_vl.server.api import protocol
from kimi_k3_vl.server.api.protocol import Service, StreamOptions
from kimi_k3_vl.server.errors import json_response

MAX_CHOICES = 1024  # prompts times n


class CompletionBody(BaseModel):
    """The fields that are not those of `SamplingParams`."""

    model_config = ConfigDict(extra="forbid")

    prompt: Any
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    echo: bool = False
    return_token_ids: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True  # no effect: K3's tokenizer adds none
    user: str | None = None


async def create_completion(service: Service, http: HttpRequest) -> Response:
    fields = await protocol.read_body(http)
    params = protocol.take_sampling_params(fields, max_tokens=16)
    body = CompletionBody.model_validate(fields)
    service.check_model(body.model)
    service.thread.check_room()  # before the work of preparing
    requests = await asyncio.to_thread(_prepare, service, body, params)
    tokenizer = service.thread.engine.tokenizer
    choices = [_Choice(index, request, body, tokenizer) for index, request in enumerate(requests)]
    head = {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": service.model_name,
    }
    updates = service.generate(requests, http)

    def usage() -> dict[str, Any]:
        firsts = requests[:: params.n]
        counts = sum(r.prompt_len for r in firsts), sum(r.cached_tokens or 0 for r in firsts)
        usage = protocol.usage(*counts, sum(choice.sent for choice in choices))
        if details := service.prediction_details(requests):
            usage["completion_tokens_details"] = details
        return {"usage": usage}

    async def chunks() -> AsyncGenerator[dict[str, Any], None]:
        options = body.stream_options
        async with aclosing(updates):
            async for index, tokens in updates:
                chunk = {**head, "choices": [choices[index].render(tokens)]}
                yield chunk | usage() if options.continuous_usage_stats else chunk
        if options.include_usage:
            yield {**head, "choices": [], **usage()}

    if body.stream:
        return protocol.event_stream(chunks())
    replies = await protocol.collect(updates, len(requests))
    return json_response(
        {**head, "choices": list(map(_Choice.render, choices, replies)), **usage()}
    )


def _prepare(service: Service, body: CompletionBody, params: SamplingParams) -> list[Request]:
    if body.best_of not in (None, params.n):
        raise RequestError("best_of must equal n", "best_of")
    if body.echo and params.logprobs is not None:
        raise RequestError("echo cannot be combined with logprobs: prompts are not scored", "echo")
    prompts = body.prompt
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        prompts = [prompts]
    if not all(map(_is_prompt, prompts)):
        raise RequestError("prompt must be text, a list of token ids, or a list of these", "prompt")
    if len(prompts) * params.n > MAX_CHOICES:
        raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", "prompt")
    engine = service.thread.engine
    return [request for prompt in prompts for request in engine.prepare(prompt, params)]


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


class _Choice:
    """Renders one request's tokens, all at once or in consecutive parts."""

    def __init__(
        self, index: int, request: Request, body: CompletionBody, tokenizer: Tokenizer | None
    ) -> None:
        self._index, self._request, self._body, self._tokenizer = index, request, body, tokenizer
        self.sent = self._offset = 0

    def render(self, tokens: list[Token]) -> dict[str, Any]:
        request, body = self._request, self._body
        choice: dict[str, Any] = {
            "index": self._index,
            "text": "".join(token.text for token in tokens),
            "logprobs": None if request.params.logprobs is None else self._logprobs(tokens),
            "finish_reason": tokens[-1].finish_reason,
            "stop_reason": tokens[-1].stop_reason,
        }
        if body.return_token_ids or not self._tokenizer:
            choice["token_ids"] = [token.id for token in tokens]
        if not self.sent:
            prompt = request.tokens[: request.prompt_len]
            if body.echo and self._tokenizer:
                choice["text"] = self._tokenizer.decode(prompt) + choice["text"]
            if body.return_token_ids or (body.echo and not self._tokenizer):
                choice["prompt_token_ids"] = prompt
        self.sent += len(tokens)
        return choice

    def _logprobs(self, tokens: list[Token]) -> dict[str, list[Any]]:
        names, values, tops, offsets = [], [], [], []
        for token in tokens:
            assert token.logprobs
            top = token.logprobs.top | {token.id: token.logprobs.chosen}
            names.append(self._name(token.id))
            values.append(token.logprobs.chosen)
            tops.append({self._name(other): logprob for other, logprob in top.items()})
            offsets.append(self._offset)
            self._offset += len(token.text)
        return {
            "tokens": names,
            "token_logprobs": values,
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _name(self, token: int) -> str:
        if not self._tokenizer:
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

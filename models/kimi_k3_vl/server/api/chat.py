"""`POST /v1/chat/completions` and `POST /tokenize`."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import Request as HttpRequest
from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from kimi_k3_vl.chat.openai_format import CONVERSATION_FIELDS, assemble, delta, parse_conversation
from kimi_k3_vl.chat.prompt import encode
from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.chat import DEFAULT_SAMPLING
from kimi_k3_vl.runner.request import Request, SamplingParams, Token
from kimi_k3_vl.server.api import protocol
from kimi_k3_vl.server.api.protocol import Service, StreamOptions
from kimi_k3_vl.server.errors import json_response

MAX_TOKENIZED = 1 << 21  # twice K3's context, so that a client can learn by how much it is over

_UNBILLED_TOKENS = 3  # Moonshot's usage leaves out the tag that the prompt ends with
_IGNORED = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier")
_FIXED = {"top_p": 0.95, "presence_penalty": 0, "frequency_penalty": 0, "n": 1}


class ChatBody(BaseModel):
    """The fields that belong neither to the conversation nor to `SamplingParams`."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    modalities: list[Literal["text"]] | None = None
    return_token_ids: bool = False
    add_special_tokens: bool = True  # no effect: K3's tokenizer adds none


async def create_chat_completion(service: Service, http: HttpRequest) -> Response:
    fields = await protocol.read_body(http)
    body, params = _read_settings(service, fields)
    service.thread.check_room()  # before the work of preparing
    conversation = await asyncio.to_thread(parse_conversation, fields)
    requests = await asyncio.to_thread(service.chats.prepare, conversation, params)
    tokenizer = service.thread.engine.tokenizer
    assert tokenizer
    thinking = conversation.effort is not None
    choices = [_Choice(n, request, body, tokenizer, thinking) for n, request in enumerate(requests)]
    head = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion.chunk" if body.stream else "chat.completion",
        "created": int(time.time()),
        "model": service.model_name,
    }
    prompt = requests[0].tokens[: requests[0].prompt_len]
    echoed = {"prompt_token_ids": prompt} if body.return_token_ids else {}
    updates = service.generate(requests, http)

    async def chunks() -> AsyncGenerator[dict[str, Any], None]:
        options, unfinished = body.stream_options, len(choices)
        async with aclosing(updates):
            for choice in choices:
                yield {**head, "choices": [choice.opening()], **echoed}
            async for index, tokens in updates:
                for piece in choices[index].pieces(tokens):
                    unfinished -= bool(piece["finish_reason"])
                    # A client that did not ask for usage may not expect a chunk without choices.
                    last = not (unfinished or options.include_usage)
                    counted = last or options.continuous_usage_stats
                    usage = _usage(service, choices) if counted else {}
                    yield {**head, "choices": [piece], **usage}
        if options.include_usage:
            yield {**head, "choices": [], **_usage(service, choices)}

    if body.stream:
        return protocol.event_stream(chunks())
    replies = await protocol.collect(updates, len(requests))
    whole = list(map(_Choice.whole, choices, replies))
    return json_response({**head, "choices": whole, **echoed, **_usage(service, choices)})


async def tokenize(service: Service, http: HttpRequest) -> Response:
    fields = await protocol.read_body(http)
    prompt = fields.pop("prompt", None)
    _read_settings(service, fields)
    tokens = await asyncio.to_thread(_tokens, service, prompt, fields)
    return json_response({"tokens": tokens, "count": len(tokens)})


def _tokens(service: Service, prompt: Any, fields: dict[str, Any]) -> list[int]:
    if prompt is None:
        measure = service.thread.engine.images.multimodal().add
        return encode(parse_conversation(fields), service.chats.tokenizer, measure, _check_count)
    if not isinstance(prompt, str) or "messages" in fields:
        raise RequestError("prompt must be text, and cannot come with messages", "prompt")
    if not (tokenizer := service.thread.engine.tokenizer):
        raise RequestError("prompt needs a tokenizer, and the checkpoint has none", "prompt")
    tokens: list[int] = []
    for block in tokenizer.encode_blocks(prompt, allow_control=True):
        tokens += block
        _check_count(len(tokens))
    return tokens


def _check_count(count: int) -> None:
    if count > MAX_TOKENIZED:
        raise RequestError(
            f"the prompt has more than the limit of {MAX_TOKENIZED} tokens", "prompt"
        )


def _read_settings(service: Service, fields: dict[str, Any]) -> tuple[ChatBody, SamplingParams]:
    others = (protocol.SAMPLING_FIELDS - {"logprobs"}).union(CONVERSATION_FIELDS, _IGNORED)
    body = ChatBody.model_validate({k: v for k, v in fields.items() if k not in others})
    service.check_model(body.model)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    sampling = fields | {"logprobs": body.top_logprobs if body.logprobs else None}
    if body.max_completion_tokens:
        sampling["max_tokens"] = body.max_completion_tokens
    params = protocol.take_sampling_params(sampling, **DEFAULT_SAMPLING)
    if service.fixed_sampling:
        if (params.temperature or 0) > 1:
            raise RequestError("temperature must be from 0 to 1 on this server", "temperature")
        for name, value in _FIXED.items():
            if getattr(params, name) != value:
                raise RequestError(f"{name} must be {value} on this server", name)
    return body, params


class _Choice:
    """Renders one request's tokens, all at once or in consecutive parts."""

    def __init__(
        self, index: int, request: Request, body: ChatBody, tokenizer: Tokenizer, thinking: bool
    ) -> None:
        self._index, self._body, self._tokenizer = index, body, tokenizer
        self._empty = {"role": "assistant", "content": ""}
        if thinking:
            self._empty["reasoning_content"] = ""
        self.request = request
        self.completion_tokens = self.reasoning_tokens = 0

    def whole(self, tokens: list[Token]) -> dict[str, Any]:
        message = self._empty | assemble(e for token in tokens for e in token.events)
        return self._shape(tokens[-1].finish_reason, message=message, **self._account(tokens))

    def opening(self) -> dict[str, Any]:
        return self._shape(None, delta=self._empty)

    def pieces(self, tokens: list[Token]) -> Iterator[dict[str, Any]]:
        deltas, details = (
            [delta(e) for token in tokens for e in token.events],
            self._account(tokens),
        )
        # Tokens inside a tag give no text, but a client may have asked for their details.
        for piece in deltas or ([{"content": ""}] if details else []):
            yield self._shape(None, delta=piece, **details)
            details = {}
        if tokens[-1].finish_reason:
            yield self._shape(tokens[-1].finish_reason, delta={})

    def _shape(self, finish_reason: str | None, **fields: Any) -> dict[str, Any]:
        return {"index": self._index, "logprobs": None, "finish_reason": finish_reason, **fields}

    def _account(self, tokens: list[Token]) -> dict[str, Any]:
        """Counts the tokens, and gives the details about each that were asked for."""
        self.completion_tokens += len(tokens)
        self.reasoning_tokens += sum(token.is_reasoning for token in tokens)
        details: dict[str, Any] = {}
        if self._body.logprobs:
            details["logprobs"] = {"content": list(map(self._logprobs, tokens))}
        if self._body.return_token_ids:
            details["token_ids"] = [token.id for token in tokens]
        return details

    def _logprobs(self, token: Token) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text, data = self._tokenizer.decode([token]), self._tokenizer.token_bytes(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        assert token.logprobs
        top = [entry(*pair) for pair in token.logprobs.top.items()]
        return entry(token.id, token.logprobs.chosen) | {"top_logprobs": top}


def _usage(service: Service, choices: list[_Choice]) -> dict[str, Any]:
    first, generated = choices[0].request, sum(choice.completion_tokens for choice in choices)
    usage = protocol.usage(first.prompt_len - _UNBILLED_TOKENS, first.cached_tokens or 0, generated)
    usage["completion_tokens_details"] = {
        "reasoning_tokens": sum(choice.reasoning_tokens for choice in choices),
        **service.prediction_details([choice.request for choice in choices]),
    }
    return {"usage": usage}

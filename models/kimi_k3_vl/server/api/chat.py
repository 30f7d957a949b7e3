"""OpenAI's Chat Completions: `POST /v1/chat/completions`."""

import time
import uuid
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from kimi_k3_vl.chat.openai_format import CONVERSATION_FIELDS, assemble, delta, parse_conversation
from kimi_k3_vl.chat.validation import validate
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.request import Request, SamplingParams, Token
from kimi_k3_vl.server.api import protocol
from kimi_k3_vl.server.api.protocol import Generation, Json, Settings, StreamOptions
from kimi_k3_vl.server.service import Call, Service

_HINTS = {"verbosity", "prediction", "add_special_tokens"}
_UNSUPPORTED = {
    **dict.fromkeys(("functions", "function_call", "audio", "web_search_options"), ()),
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), (True,)),
    "modalities": ([], ["text"]),
    "echo": (False,),
    "best_of": (1,),
}


class _Settings(Settings):
    stream_options: StreamOptions = StreamOptions()
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    return_token_ids: bool = False


_KNOWN = {*_Settings.model_fields, *CONVERSATION_FIELDS, *_HINTS}


async def create(call: Call) -> Generation:
    settings, params, chat = await call.parse(
        lambda service, fields: (*read_settings(service, fields), parse_conversation(fields))
    )
    requests = await call.prepare_chat(chat, params)
    completion = _ChatCompletion(call.service, requests, settings, thinking=bool(chat.effort))
    if params.prompt_logprobs is not None:
        completion.echoed = call.reserve_echo(requests, "prompt_logprobs")
    elif settings.return_token_ids:
        completion.echoed = call.reserve_echo(requests, "return_token_ids")
    return completion


def read_settings(service: Service, fields: Json) -> tuple[_Settings, SamplingParams]:
    protocol.screen(service, fields, _KNOWN, _UNSUPPORTED)
    settings = validate(_Settings, fields)
    service.check_model(settings.model)
    if settings.top_logprobs and not settings.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    fields["logprobs"] = settings.top_logprobs if settings.logprobs else None
    return settings, protocol.chat_params(service, fields, max_tokens="max_completion_tokens")


class _ChatCompletion(Generation):
    def __init__(
        self, service: Service, requests: list[Request], settings: _Settings, thinking: bool
    ) -> None:
        super().__init__(service, requests, settings.stream)
        self._settings, self._tokenizer = settings, service.chats.tokenizer
        self._unfinished, self._scores_due = len(requests), True
        self._empty = {"role": "assistant", "content": ""}
        if thinking:
            self._empty["reasoning_content"] = ""
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion.chunk" if settings.stream else "chat.completion",
            "created": int(time.time()),
            "model": service.model_name,
        }

    def whole(self, replies: list[list[Token]]) -> Json:
        choices = []
        for index, tokens in enumerate(replies):
            message = self._empty | assemble(event for token in tokens for event in token.events)
            details = self._details(tokens)
            choices.append(_choice(index, tokens[-1].finish_reason, message=message, **details))
        extras = self._prompt_ids() | self._prompt_scores(0) | self._usage()
        return {**self._head, "choices": choices, **extras}

    def opening(self) -> Iterator[Json]:
        for index in range(len(self.requests)):
            choice = _choice(index, None, delta=self._empty)
            yield {**self._head, "choices": [choice], **self._prompt_ids()}

    def events(self, index: int, tokens: list[Token]) -> Iterator[Json]:
        options = self._settings.stream_options
        for choice in self._pieces(index, tokens):
            self._unfinished -= bool(choice["finish_reason"])
            # A client that did not ask for usage may not expect a chunk without choices.
            last = not (self._unfinished or options.include_usage)
            usage = self._usage() if last or options.continuous_usage_stats else {}
            yield {**self._head, "choices": [choice], **self._prompt_scores(index), **usage}

    def closing(self) -> Iterator[Json]:
        if self._settings.stream_options.include_usage:
            yield {**self._head, "choices": [], **self._usage()}

    def _pieces(self, index: int, tokens: list[Token]) -> Iterator[Json]:
        deltas = [delta(event) for token in tokens for event in token.events]
        details = self._details(tokens)
        # Tokens inside a tag give no text, but a client may have asked for their details.
        for piece in deltas or ([{"content": ""}] if details or self._has_scores_due() else []):
            yield _choice(index, None, delta=piece, **details)
            details = {}
        if tokens[-1].finish_reason:
            yield _choice(index, tokens[-1].finish_reason, delta={})

    def _details(self, tokens: list[Token]) -> Json:
        """Counts the tokens, and gives what was asked for about each."""
        self.count(tokens)
        details: Json = {}
        if self._settings.logprobs:
            details["logprobs"] = {"content": list(map(self._logprobs, tokens))}
        if self._settings.return_token_ids:
            details["token_ids"] = [token.id for token in tokens]
        return details

    def _logprobs(self, token: Token) -> Json:
        def entry(token: int, logprob: float) -> Json:
            text, data = self._tokenizer.decode([token]), self._tokenizer.token_bytes(token)
            return {"token": text, "logprob": logprob, "bytes": list(data)}

        assert token.logprobs
        top = [entry(*pair) for pair in token.logprobs.top.items()]
        return entry(token.id, token.logprobs.chosen) | {"top_logprobs": top}

    def _prompt_ids(self) -> Json:
        first, asked = self.requests[0], self._settings.return_token_ids
        return {"prompt_token_ids": first.tokens[: first.prompt_len]} if asked else {}

    def _has_scores_due(self) -> bool:
        return self._scores_due and self.requests[0].params.prompt_logprobs is not None

    def _prompt_scores(self, index: int) -> Json:
        """The choices share a prompt, so its logprobs are sent once."""
        if not self._has_scores_due():
            return {}
        request, self._scores_due = self.requests[index], False
        count = request.params.prompt_logprobs or 0
        return {"prompt_logprobs": protocol.prompt_logprobs(request, count, self._tokenizer)}

    def _usage(self) -> Json:
        counts = self.chat_input_tokens()
        return {"usage": self.usage(*counts, reasoning_tokens=self.reasoning_tokens)}


def _choice(index: int, finish_reason: str | None, **fields: object) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": finish_reason, **fields}

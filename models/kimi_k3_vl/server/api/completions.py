"""OpenAI's Completions: `POST /v1/completions`."""

import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from kimi_k3_vl.chat.validation import MAX_DOCUMENT_VALUES, validate
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.request import Logprobs, Request, SamplingParams, Token, generated
from kimi_k3_vl.server.api import protocol
from kimi_k3_vl.server.api.protocol import Generation, Json, Settings, StreamOptions
from kimi_k3_vl.server.body import VALUE_BYTES
from kimi_k3_vl.server.service import Call, Service

MAX_CHOICES = 1024  # This bounds prompts times n.

_DEFAULTS = {"temperature": 1.0, "max_tokens": 16}
_UNSUPPORTED = {"suffix": ("",), "response_format": ({"type": "text"},)}


class _Settings(Settings):
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    prompt_logprobs: int | None = None
    best_of: int | None = None
    add_special_tokens: bool = True  # It has no effect, since K3's tokenizer adds none.


async def create(call: Call) -> Generation:
    settings, params, prompts = await call.parse(_parse)
    call.service.thread.check_room(len(prompts) * params.n)
    requests = await call.run(lambda: _prepare(call, prompts, params))
    completion = _Completion(call.service, requests, settings)
    if settings.prompt_logprobs is not None:
        completion.echoed = call.reserve_echo(requests, "prompt_logprobs")
    elif settings.echo or settings.return_token_ids:
        name = "echo" if settings.echo else "return_token_ids"
        completion.echoed = call.reserve_echo(requests, name)
    return completion


def _parse(service: Service, fields: Json) -> tuple[_Settings, SamplingParams, list[Any]]:
    protocol.screen(service, fields, {"prompt", *_Settings.model_fields}, _UNSUPPORTED)
    settings = validate(_Settings, fields)
    service.check_model(settings.model)
    if settings.echo and fields.get("max_tokens") == 0:
        fields.setdefault("prompt_logprobs", 0)  # Only a scored prompt may have no reply.
    params = protocol.sampling_params(fields, _DEFAULTS)
    if settings.echo and params.logprobs is not None:
        params = replace(params, prompt_logprobs=max(params.logprobs, params.prompt_logprobs or 0))
    if settings.best_of not in (None, params.n):
        raise RequestError("best_of must equal n", "best_of")
    prompts = fields.get("prompt")
    if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
        prompts = [prompts]
    if len(prompts) * params.n > MAX_CHOICES:
        raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", "prompt")
    if not all(map(_is_prompt, prompts)):
        raise RequestError("prompt must be text, a list of token ids, or a list of these", "prompt")
    return settings, params, prompts


def _is_prompt(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})


def _prepare(call: Call, prompts: list[Any], params: SamplingParams) -> list[Request]:
    prepare, total = call.service.engine.intake.preparer(params), 0
    requests: list[Request] = []
    for prompt in prompts:
        requests += prepare(prompt)
        if (total := total + requests[-1].prompt_len) > MAX_DOCUMENT_VALUES:
            raise RequestError(
                f"the prompts have more than the limit of {MAX_DOCUMENT_VALUES} tokens", "prompt"
            )
        call.prompts.take(requests[-1].prompt_len * VALUE_BYTES)
    return requests


class _Completion(Generation):
    def __init__(self, service: Service, requests: list[Request], settings: _Settings) -> None:
        super().__init__(service, requests, settings.stream)
        self._settings, self._tokenizer = settings, service.engine.tokenizer
        self._offsets: dict[int, int] = {}  # Each choice that has begun has sent this much text.
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": service.model_name,
        }

    def whole(self, replies: list[list[Token]]) -> Json:
        choices = [self._choice(index, tokens) for index, tokens in enumerate(replies)]
        return {**self._head, "choices": choices, **self._usage()}

    def events(self, index: int, tokens: list[Token]) -> Iterator[Json]:
        chunk = {**self._head, "choices": [self._choice(index, tokens)]}
        yield (
            chunk | self._usage() if self._settings.stream_options.continuous_usage_stats else chunk
        )

    def closing(self) -> Iterator[Json]:
        if self._settings.stream_options.include_usage:
            yield {**self._head, "choices": [], **self._usage()}

    def _usage(self) -> Json:
        firsts = self.requests[:: self.requests[0].params.n]
        counts = sum(r.prompt_len for r in firsts), sum(r.cached_tokens or 0 for r in firsts)
        return {"usage": self.usage(*counts)}

    def _choice(self, index: int, results: list[Token]) -> Json:
        """Renders a request's next tokens. The first of its parts also has the prompt."""
        request, settings, tokenizer = self.requests[index], self._settings, self._tokenizer
        tokens, first = generated(results), index not in self._offsets
        self.count(tokens)
        choice: Json = {
            "index": index,
            "finish_reason": results[-1].finish_reason,
            "stop_reason": results[-1].stop_reason,
        }
        if settings.return_token_ids or not tokenizer:
            choice["token_ids"] = [token.id for token in tokens]
        if first and (settings.return_token_ids or (settings.echo and not tokenizer)):
            choice["prompt_token_ids"] = request.tokens[: request.prompt_len]
        if first and settings.prompt_logprobs is not None:
            count = settings.prompt_logprobs
            choice["prompt_logprobs"] = protocol.prompt_logprobs(request, count, tokenizer)
        if first and settings.echo:
            tokens = [*self._echo(request), *tokens]
        offset, top = self._offsets.get(index, 0), request.params.logprobs
        choice["text"] = "".join(token.text for token in tokens)
        choice["logprobs"] = None if top is None else self._logprobs(tokens, top, offset)
        self._offsets[index] = offset + len(choice["text"])
        return choice

    def _echo(self, request: Request) -> Iterator[Token]:
        """The prompt, as if it had been generated. Its first token has no logprob."""
        decoder, scores = self._tokenizer and self._tokenizer.stream(), request.prompt_logprobs
        for position, token in enumerate(request.tokens[: request.prompt_len]):
            text = decoder.push(token) if decoder else ""
            text += decoder.flush() if decoder and position == request.prompt_len - 1 else ""
            yield Token(token, text, scores[position - 1] if position and scores else None)

    def _logprobs(self, tokens: Iterable[Token], count: int, offset: int) -> dict[str, list[Any]]:
        keys = "tokens", "token_logprobs", "top_logprobs", "text_offset"
        columns: dict[str, list[Any]] = {key: [] for key in keys}
        for token in tokens:
            scores = token.logprobs
            top = scores and self._top(token.id, scores, count)
            row = self._name(token.id), scores and scores.chosen, top, offset
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            offset += len(token.text)
        return columns

    def _top(self, token: int, scores: Logprobs, count: int) -> dict[str, float]:
        pairs = [*list(scores.top.items())[:count], (token, scores.chosen)]
        return {self._name(other): logprob for other, logprob in pairs}

    def _name(self, token: int) -> str:
        if not self._tokenizer:
            return f"token_id:{token}"
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

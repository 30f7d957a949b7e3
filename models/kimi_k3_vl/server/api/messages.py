"""Anthropic's Messages: `POST /v1/messages` and `POST /v1/messages/count_tokens`."""

import json
import uuid
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from kimi_k3_vl.chat import conversation
from kimi_k3_vl.chat.conversation import (
    Conversation,
    EffortName,
    Located,
    Message,
    Part,
    ResponseFormat,
    Tool,
    ToolChoice,
    resolve_effort,
)
from kimi_k3_vl.chat.events import CallArguments, CallStart, Event, Reasoning, Reply, Text
from kimi_k3_vl.chat.validation import (
    Arguments,
    Items,
    JsonObject,
    Model,
    OptionalItems,
    one_of,
    or_text,
    text_part,
    validate,
)
from kimi_k3_vl.errors import RequestError
from kimi_k3_vl.runner.request import Request, SamplingParams, Token
from kimi_k3_vl.server.api import protocol
from kimi_k3_vl.server.api.protocol import Generation, Json, Settings
from kimi_k3_vl.server.errors import Failure
from kimi_k3_vl.server.service import Call, Service

# Claude Code starts its system prompt with a block that varies, which would defeat prefix reuse.
_BILLING_BLOCK = "x-anthropic-billing-header"
_UNSUPPORTED = {**protocol.CHAT_ONLY, "mcp_servers": ([],), "container": ()}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class _Text(Model):
    type: Literal["text"]
    text: str


class _Base64(Model):
    type: Literal["base64"]
    data: str


class _Url(Model):
    type: Literal["url"]
    url: str


class _Image(Model):
    type: Literal["image"]
    source: Annotated[_Base64 | _Url, one_of(_Base64, _Url)]


class _PlainText(Model):
    type: Literal["text"]
    data: str


class _Document(Model):
    type: Literal["document"]
    source: _PlainText


class _ToolReference(Model):
    type: Literal["tool_reference"]
    tool_name: str


_CONTENT = _Text, _Image, _Document, _ToolReference


class _Thinking(Model):
    type: Literal["thinking"]
    thinking: str


class _ToolUse(Model):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Arguments = ""


class _ToolResult(Model):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[OptionalItems[Annotated[Any, one_of(*_CONTENT)]], or_text(text_part)]


class _Skipped(Model):
    """What only Anthropic's own service can read."""

    type: Literal[
        "redacted_thinking",
        "server_tool_use",
        "web_search_tool_result",
        "web_fetch_tool_result",
        "tool_search_tool_result",
    ]


_Block = Annotated[Any, one_of(*_CONTENT, _Thinking, _ToolUse, _ToolResult, _Skipped)]


class _Message(Model):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], or_text(text_part)]


class _Tool(Model):
    type: str = "custom"  # Tools of any other type are defined by Anthropic, and are skipped.
    name: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None


class _ToolChoice(Model):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(Model):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class _Format(Model):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class _OutputConfig(Model):
    effort: EffortName | None = None
    format: _Format | None = None


class _Request(Model):
    system: Annotated[OptionalItems[_Text], or_text(text_part)]
    messages: Annotated[Items[_Message], Field(min_length=1)]
    tools: OptionalItems[_Tool]
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None  # This is the beta's name for `output_config.format`.


_KNOWN = {*_Request.model_fields, *Settings.model_fields, "stop_sequences", "cache_control"}


async def create(call: Call) -> Generation:
    settings, params, chat = await call.parse(_parse)
    return _Reply(call.service, await call.prepare_chat(chat, params), settings.stream)


async def count_tokens(call: Call) -> Json:
    _, _, chat = await call.parse(
        lambda service, fields: _parse(service, fields | {"max_tokens": 1})
    )
    tokens, images = await call.tokenize_chat(chat)
    return {"input_tokens": protocol.billed_tokens(len(tokens) + images.extra_tokens)}


def error_body(failure: Failure) -> Json:
    message = failure.message
    if failure.overflow:  # Claude Code looks for these words, and then compacts the conversation.
        tokens, limit = failure.overflow
        message = f"prompt is too long: {tokens} tokens > {min(limit, tokens - 1)} maximum"
    kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _parse(service: Service, fields: Json) -> tuple[Settings, SamplingParams, Conversation]:
    protocol.screen(service, fields, _KNOWN, _UNSUPPORTED)
    settings = validate(Settings, fields)
    service.check_model(settings.model)
    if "max_tokens" not in fields:
        raise RequestError("max_tokens is missing", "max_tokens")
    params = protocol.chat_params(service, fields | {"logprobs": None}, stop="stop_sequences")
    request = validate(_Request, fields)
    messages, choice, thinking = _messages(request), request.tool_choice, request.thinking
    names = [Located(choice.name, "tool_choice.name")] if choice.type == "tool" else None
    switch = thinking.type != "disabled" if thinking else None
    chat = Conversation.build(
        messages,
        continues=request.messages[-1].role == "assistant" and not messages[-1].calls,
        tools=list(_tools(request.tools)),
        tool_choice=ToolChoice(
            "required" if choice.type in ("any", "tool") else choice.type, names
        ),
        parallel_calls=not choice.disable_parallel_tool_use,
        response_format=_response_format(request),
        effort=resolve_effort([switch], [request.output_config.effort]),
        thinking_budget=thinking.budget_tokens if thinking else None,
    )
    return settings, params, chat


def _messages(request: _Request) -> list[Message]:
    messages = _system(request.system, "system")
    for role, group in groupby(enumerate(request.messages), lambda pair: pair[1].role):
        sources = [(source.content, f"messages[{n}].content") for n, source in group]
        if role == "assistant":  # Consecutive assistant messages are one turn.
            messages.append(_assistant(sources))
        else:
            translate = _system if role == "system" else _user
            messages += [each for blocks, path in sources for each in translate(blocks, path)]
    return messages


def _system(blocks: list[Any], path: str) -> list[Message]:
    parts = [part for part in _parts(blocks, path) if not _is_billing(part)]
    return [Message("system", path, parts)] if parts else []


def _is_billing(part: Part) -> bool:
    return isinstance(part, str) and part.startswith(_BILLING_BLOCK)


def _user(blocks: list[Any], path: str) -> list[Message]:
    """Each tool result is a message of its own, and the results come before the rest."""
    messages = []
    for n, block in enumerate(blocks):
        if isinstance(block, _ToolResult):
            at, call_id = (
                f"{path}[{n}].content",
                Located(block.tool_use_id, f"{path}[{n}].tool_use_id"),
            )
            messages.append(Message("tool", at, _parts(block.content, at), call_id=call_id))
    parts = _parts(blocks, path, _ToolResult)
    return [*messages, Message("user", path, parts)] if parts or not messages else messages


def _assistant(sources: list[tuple[list[Any], str]]) -> Message:
    blocks = [block for content, _ in sources for block in content]
    return Message(
        "assistant",
        sources[-1][1],
        [part for content, path in sources for part in _parts(content, path, _Thinking, _ToolUse)],
        reasoning="".join(b.thinking for b in blocks if isinstance(b, _Thinking)),
        calls=[conversation.Call(b.id, b.name, b.input) for b in blocks if isinstance(b, _ToolUse)],
    )


def _parts(blocks: list[Any], path: str, *handled: type) -> list[Part]:
    """Each text stays a part of its own. The caller takes care of the `handled` kinds."""
    parts: list[Part] = []
    for n, block in enumerate(blocks):
        match block:
            case _Text(text=text) | _ToolReference(tool_name=text):
                parts.append(text)
            case _Document():
                parts.append(block.source.data)
            case _Image(source=_Url(url=url)):
                parts.append(Located(url, f"{path}[{n}].source.url"))
            case _Image(source=_Base64(data=data)):
                parts.append(Located(f"data:;base64,{data}", f"{path}[{n}].source.data"))
            case _ if not isinstance(block, (_Skipped, *handled)):
                raise Located(block, f"{path}[{n}]").refusal(f"this role cannot hold {block.type}")
    return parts


def _tools(tools: list[_Tool]) -> Iterator[Tool]:
    for n, tool in enumerate(tools):
        if tool.type == "custom":
            name = Located(tool.name or "", f"tools[{n}].name")
            schema = Located(tool.input_schema, f"tools[{n}].input_schema")
            yield Tool.function(name, tool.description, schema, tool.strict)


def _response_format(request: _Request) -> ResponseFormat | None:
    forms = {"output_config.format": request.output_config.format}
    for path, form in (forms | {"output_format": request.output_format}).items():
        if form:
            return ResponseFormat("json_schema", Located(form.schema_, f"{path}.schema"), True)
    return None


class _Reply(Generation):
    """`message_start` waits for the first token, since only then is the reused prefix known."""

    named_events = True

    def __init__(self, service: Service, requests: list[Request], stream: bool) -> None:
        super().__init__(service, requests, stream)
        self._id = f"msg_{uuid.uuid4().hex}"
        self._index = -1
        self._open: type[Event] | None = None  # This kind of event began the open block.

    def whole(self, replies: list[list[Token]]) -> Json:
        (tokens,) = replies
        self.count(tokens)
        reply = Reply.of(event for token in tokens for event in token.events)
        thinking = {"type": "thinking", "thinking": reply.reasoning, "signature": self._id}
        content: list[Json] = [thinking] if reply.reasoning else []
        content += [text_part(reply.text)] if reply.text else []
        content += [_tool_use(call.id, call.name, _input(call.arguments)) for call in reply.calls]
        return self._message(content, _stop(tokens[-1]))

    def events(self, index: int, tokens: list[Token]) -> Iterator[Json]:
        if not self.output_tokens:
            ending = {"stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": self._message([], ending)}
        self.count(tokens)
        for token in tokens:
            for event in token.events:
                yield from self._render(event)
        if tokens[-1].finish_reason:
            yield from self._close_block()
            yield {"type": "message_delta", "delta": _stop(tokens[-1]), "usage": self._usage()}
            yield {"type": "message_stop"}

    def failed(self, failure: Failure) -> list[Json]:
        return [error_body(failure)]

    def _render(self, event: Event) -> Iterator[Json]:
        match event:
            case Reasoning():
                if self._open is not Reasoning:
                    block = {"type": "thinking", "thinking": "", "signature": ""}
                    yield from self._open_block(event, block)
                yield self._delta("thinking_delta", thinking=event.text)
            case Text():
                if self._open is not Text:
                    yield from self._open_block(event, text_part(""))
                yield self._delta("text_delta", text=event.text)
            case CallStart():
                yield from self._open_block(event, _tool_use(event.id, event.name, {}))
            case CallArguments():
                yield self._delta("input_json_delta", partial_json=event.text)

    def _open_block(self, event: Event, block: Json) -> Iterator[Json]:
        yield from self._close_block()
        self._index, self._open = self._index + 1, type(event)
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _close_block(self) -> Iterator[Json]:
        if self._open is Reasoning:  # Clients drop unsigned thinking. No signature is ever checked.
            yield self._delta("signature_delta", signature=self._id)
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {
            "type": "content_block_delta",
            "index": self._index,
            "delta": {"type": kind, **fields},
        }

    def _message(self, content: list[Json], ending: Json) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant"}
        model = self.service.model_name
        return {**head, "model": model, "content": content, **ending, "usage": self._usage()}

    def _usage(self) -> Json:
        prompt_tokens, cached_tokens = self.chat_input_tokens()
        return {
            "input_tokens": prompt_tokens - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }


def _tool_use(call_id: str | None, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _input(arguments: str) -> Json:
    """It has to be an object, so a call that was cut off gives the arguments that it completed."""
    try:
        value = from_json(arguments, allow_partial=True)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _stop(last: Token) -> Json:
    if isinstance(last.stop_reason, str) and last.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
    return {"stop_reason": _STOP_REASONS[last.finish_reason or "stop"], "stop_sequence": None}

"""A reply as the output items of the Responses API, and as the events that build them."""

import base64
import json
import time
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from kimi_k3_vl.chat.events import CallArguments, CallStart, Event, Reasoning, Text
from kimi_k3_vl.runner.request import Request, Token
from kimi_k3_vl.server.api.protocol import Generation, Json
from kimi_k3_vl.server.api.responses.request import (
    CUSTOM_KEY,
    OPAQUE,
    REASONING_ID,
    Origin,
    Rendering,
)
from kimi_k3_vl.server.errors import Failure
from kimi_k3_vl.server.service import Service


@dataclass(frozen=True)
class _Kind:
    """How one type of item holds its text, and how that text streams."""

    type: str
    id_prefix: str
    key: str  # The item keeps its text, or its list of parts, here.
    events: str  # The names of its `.delta` and `.done` events start with this.
    part: Json | None = None  # If its text is in a part, these are the part's other fields.
    part_events: str = ""
    extras: Json = field(default_factory=dict)  # Each event inside the item has these.


_REASONING = _Kind(
    "reasoning", REASONING_ID, "summary", "reasoning_summary_text",
    {"type": "summary_text"}, "reasoning_summary_part", {"summary_index": 0},
)  # fmt: skip
_MESSAGE = _Kind(
    "message", "msg_", "content", "output_text",
    {"type": "output_text", "annotations": []}, "content_part", {"content_index": 0},
)  # fmt: skip
_FUNCTION = _Kind("function_call", "fc_", "arguments", "function_call_arguments")
_CUSTOM = _Kind("custom_tool_call", "ctc_", "input", "custom_tool_call_input")


@dataclass
class _OpenItem:
    kind: _Kind
    head: Json
    pieces: list[str] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # A custom call is also kept as JSON.


class Response(Generation):
    named_events = True

    def __init__(self, service: Service, requests: list[Request], rendering: Rendering) -> None:
        super().__init__(service, requests, rendering.stream)
        self._rendering, self._numbers = rendering, count()
        self._head = {"id": f"resp_{uuid.uuid4().hex}", "created_at": int(time.time())}
        self._output: list[Json] = []
        self._open: _OpenItem | None = None
        self._status = "in_progress"

    def whole(self, replies: list[list[Token]]) -> Json:
        deque(self.events(0, replies[0]), maxlen=0)  # The events build the output as they go.
        return self._response()

    def opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response())

    def events(self, index: int, tokens: list[Token]) -> Iterator[Json]:
        self.count(tokens)
        for token in tokens:
            for event in token.events:
                yield from self._render(event)
        if reason := tokens[-1].finish_reason:
            self._status = "incomplete" if reason == "length" else "completed"
            yield from self._close_item(self._status)

    def closing(self) -> Iterator[Json]:
        yield self._event(self._status, response=self._response())

    def failed(self, failure: Failure) -> Iterator[Json]:
        code = "invalid_prompt" if failure.status == 400 else "server_error"
        self._status, error = "failed", {"code": code, "message": failure.message}
        yield self._event("failed", response=self._response() | {"error": error})

    def _render(self, event: Event) -> Iterator[Json]:
        kind = self._open and self._open.kind
        match event:
            case Reasoning() if kind is not _REASONING:
                yield from self._open_item(_REASONING)
            case Text() if kind is not _MESSAGE:
                yield from self._open_item(_MESSAGE, role="assistant")
            case CallStart():
                origin = self._rendering.origins.get(event.name, Origin({"name": event.name}))
                kind = _CUSTOM if origin.is_custom else _FUNCTION
                yield from self._open_item(kind, call_id=event.id, **origin.names)
                return
        assert self._open
        if isinstance(event, CallArguments) and kind is _CUSTOM:
            self._open.arguments.append(event.text)
            yield from self._delta(self._open, event.unescaped if event.key == CUSTOM_KEY else "")
        else:
            yield from self._delta(self._open, event.text)

    def _open_item(self, kind: _Kind, **fields: str) -> Iterator[Json]:
        yield from self._close_item("completed")
        head = {"type": kind.type, "id": kind.id_prefix + uuid.uuid4().hex, **fields}
        self._open = item = _OpenItem(kind, head)
        empty = head | {"status": "in_progress", kind.key: [] if kind.part else ""}
        yield self._event("output_item.added", output_index=len(self._output), item=empty)
        if kind.part:
            yield self._inside(item, f"{kind.part_events}.added", part=kind.part | {"text": ""})

    def _delta(self, item: _OpenItem, text: str) -> Iterator[Json]:
        if text:
            item.pieces.append(text)
            yield self._text_event(item, "delta", delta=text)

    def _close_item(self, status: str) -> Iterator[Json]:
        item, self._open = self._open, None
        if item is None:
            return
        if item.arguments and not item.pieces:
            yield from self._delta(item, _custom_input("".join(item.arguments)))
        kind, text = item.kind, "".join(item.pieces)
        done = item.head | {"status": status, kind.key: text}
        yield self._text_event(item, "done", **{"text" if kind.part else kind.key: text})
        if kind.part:
            done[kind.key] = [part := kind.part | {"text": text}]
            yield self._inside(item, f"{kind.part_events}.done", part=part)
        if kind is _REASONING:  # Some clients send an item back only if it has one of these.
            done["content"] = [{"type": "reasoning_text", "text": text}]
            if self._rendering.opaque_reasoning:
                done["encrypted_content"] = OPAQUE + base64.b64encode(text.encode()).decode()
        yield self._event("output_item.done", output_index=len(self._output), item=done)
        self._output.append(done)

    def _text_event(self, item: _OpenItem, stage: str, **fields: str) -> Json:
        event = self._inside(item, f"{item.kind.events}.{stage}", **fields)
        return event | {"logprobs": []} if item.kind is _MESSAGE else event

    def _inside(self, item: _OpenItem, name: str, **fields: object) -> Json:
        place = {"item_id": item.head["id"], "output_index": len(self._output)}
        return self._event(name, **place, **item.kind.extras, **fields)

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _response(self) -> Json:
        incomplete = self._status == "incomplete"
        return {
            **self._head,
            "object": "response",
            "model": self.service.model_name,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if incomplete else None,
            "output": list(self._output),
            "usage": None if self._status == "in_progress" else self._usage(),
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
            **self._rendering.repeated,
        }

    def _usage(self) -> Json:
        prompt_tokens, cached_tokens = self.chat_input_tokens()
        return {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": prompt_tokens + self.output_tokens,
        }


def _custom_input(arguments: str) -> str:
    """The input of a call that did not write it as a string element. Nothing written is lost."""
    try:
        value = json.loads(arguments)[CUSTOM_KEY]
    except (ValueError, LookupError, TypeError, RecursionError):
        return arguments
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

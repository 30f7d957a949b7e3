"""Turns generated ids into reasoning, content and tool calls, one token at a time."""

import json
import secrets
from collections.abc import Sequence

from kimi_k3_vl.chat.events import CallArguments, CallStart, Event, Reasoning, Text
from kimi_k3_vl.chat.markup import Markup, is_json, read_tag
from kimi_k3_vl.chat.stops import StopStrings
from kimi_k3_vl.chat.tokenizer import Tokenizer


class ReplyParser:
    """Reads one assistant turn, starting inside `channel`. It accepts any sequence of ids.

    Tags are found by their control ids, so the same characters in ordinary tokens are data.
    """

    def __init__(self, tokenizer: Tokenizer, channel: str, stop: Sequence[str] = ()) -> None:
        self.reasoning_tokens = 0
        self.num_calls = 0
        self._tokenizer = tokenizer
        self._markup = Markup.of(tokenizer)
        self._text = tokenizer.stream()
        self._stop = StopStrings(stop)
        self._channel: str | None = channel
        self._call: _Arguments | None = None
        self._tag: list[int] | None = None  # These are the ids of an unfinished tag.
        self._ended = False
        self._events: list[Event] = []

    @property
    def stop_string(self) -> str | None:
        """The stop string that has appeared in the content, if any."""
        return self._stop.found

    def push(self, token: int) -> list[Event]:
        if not (self._ended or self.stop_string):
            self._read(token)
        return self._take()

    def finish(self) -> list[Event]:
        """What was held back when the output ended. A call that is still open was cut off."""
        self._write(self._text.flush())
        self._release_content()
        if self._call:
            self._add_arguments(self._call.cut())
        self._ended = True
        return self._take()

    def finish_reason(self, hit_limit: bool) -> str:
        if hit_limit and not self.stop_string:
            return "length"
        return "tool_calls" if self.num_calls else "stop"

    def _read(self, token: int) -> None:
        if token in self._tokenizer.eos_ids:
            self._write(self._text.flush())
            self._close("message")
        elif token in (self._markup.open, self._markup.close):
            self._write(self._text.flush())
            self._tag = [token]
        elif self._tag and token == self._markup.sep:
            (start, *ids), self._tag = self._tag, None
            name, attributes = read_tag(self._tokenizer.decode(ids))
            if start == self._markup.open:
                self._open(name, attributes)
            else:
                self._close(name)
        elif self._tokenizer.is_control(token):
            return
        elif self._tag:
            self._tag.append(token)
        else:
            self.reasoning_tokens += self._channel == "think"
            self._write(self._text.push(token))

    def _open(self, name: str, attributes: dict[str, str]) -> None:
        if name in ("think", "response", "tools", "call"):
            self._leave()
        if name in ("think", "response"):
            self._channel = name
        elif name == "call" and attributes.get("tool"):
            self._call = _Arguments()
            call_id = f"call_{secrets.token_hex(12)}"
            self._events.append(CallStart(self.num_calls, call_id, attributes["tool"]))
            self.num_calls += 1
        elif self._call and name in ("argument", "json"):
            self._add_arguments(self._call.open_element(name, attributes))

    def _close(self, name: str) -> None:
        if name in ("message", "tools", self._channel) or (self._call and name == "call"):
            self._leave()
        elif self._call and name in ("argument", "json"):
            self._add_arguments(self._call.close_element())
        self._ended = name == "message"

    def _leave(self) -> None:
        """Ends the open channel or call."""
        self._release_content()
        if self._call:
            self._add_arguments(self._call.close())
        self._channel = self._call = None

    def _write(self, text: str) -> None:
        if self._channel == "think":
            self._add_text(Reasoning, text)
        elif self._channel == "response":
            self._add_text(Text, self._stop.push(text))
        elif self._call:
            self._add_arguments(self._call.write(text), self._call.string_key, text)

    def _release_content(self) -> None:
        self._add_text(Text, self._stop.flush())

    def _add_text(self, kind: type[Reasoning | Text], text: str) -> None:
        if text:
            self._events.append(kind(text))

    def _add_arguments(self, text: str, key: str | None = None, unescaped: str = "") -> None:
        if text:
            self._events.append(CallArguments(self.num_calls - 1, text, key, unescaped))

    def _take(self) -> list[Event]:
        events, self._events = self._events, []
        return events


class _Arguments:
    """Writes a call's elements as one JSON text. Each method returns the text that it adds."""

    def __init__(self) -> None:
        self._form: str | None = None  # The first "argument" or "json" to give text decides.
        self._element: str | None = None  # "string", "literal" or "json"
        self._literal: list[str] = []
        self.string_key: str | None = None  # It is set while a string argument is open.

    def open_element(self, name: str, attributes: dict[str, str]) -> str:
        text = self.close_element()
        if name == "json" and self._form is None:
            self._element = "json"
        elif name == "argument" and "key" in attributes and self._form != "json":
            text += f"{', ' if self._form else '{'}{_quote(attributes['key'])}: "
            self._form = "argument"
            self._element = "string" if attributes.get("type") == "string" else "literal"
            if self._element == "string":
                text, self.string_key = text + '"', attributes["key"]
        return text

    def write(self, text: str) -> str:
        if self._element == "string":
            return _quote(text)[1:-1]
        if self._element == "json" and text:
            self._form = "json"
            return text
        if self._element == "literal":
            self._literal.append(text)
        return ""

    def close_element(self) -> str:
        element, body = self._element, self.cut()
        if element == "literal":
            return body if is_json(body) else _quote(body)
        return '"' if element == "string" else ""

    def close(self) -> str:
        return self.close_element() + {None: "{}", "argument": "}", "json": ""}[self._form]

    def cut(self) -> str:
        body, self._literal, self._element = "".join(self._literal), [], None
        self.string_key = None
        return body


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

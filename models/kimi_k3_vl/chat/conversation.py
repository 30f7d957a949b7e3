"""The part of a chat request that decides the prompt and the grammar, checked and resolved."""

import json
import re
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

from PIL import Image

from kimi_k3_vl.chat.fields import Field

MAX_TOOLS = 1024
CONVERSATION_FIELDS = (
    *("messages", "continue_final_message", "add_generation_prompt"),
    *("tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("thinking", "reasoning_effort", "chat_template_kwargs"),
)

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,255}")
_EFFORTS = ("low", "high", "max")
_EFFORT_ALIASES = {"minimal": "low", "medium": "high", "xhigh": "max"}

Part = str | Field  # text, or the source of an image


@dataclass(frozen=True)
class Tool:
    declaration: dict[str, Any]  # exactly as the client sent it
    name: str
    parameters: Field
    strict: bool


@dataclass(frozen=True)
class Call:
    id: str | None
    name: str
    arguments: str | dict[str, Any]


@dataclass
class Message:
    source: Field
    role: str
    parts: list[Part]
    name: str = ""  # of the speaker, or in a tool result, of the tool
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    index: int = 0  # of a tool result, from 1


@dataclass(frozen=True)
class ResponseFormat:
    type: str  # "json_object" or "json_schema"
    schema: Field
    strict: bool


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    prefill: Message | None  # a final assistant message to continue
    tools: list[Tool]  # the request's own, without those of system messages
    callable_tools: list[Tool]  # those that the reply may call
    tool_choice: str  # "auto", "none" or "required"
    parallel_calls: bool
    response_format: ResponseFormat | None
    effort: str | None  # None when thinking is off

    @property
    def first_channel(self) -> str:
        """The element that the prompt leaves open."""
        return "think" if self.effort and self.prefill is None else "response"

    @classmethod
    def parse(cls, request: dict[str, Any]) -> "Conversation":
        """Raises a RequestError that names the field. Reads only `CONVERSATION_FIELDS`."""
        body = Field(request)
        if not body["messages"].required(list):
            raise body["messages"].error("there must be at least one")
        declared: dict[str, Tool] = {}
        tools = _tools(body["tools"], declared)
        messages = [_message(source, declared) for source in body["messages"]]
        prefill = messages.pop() if _continues(body, messages) else None
        tool_choice, callable_tools = _tool_choice(body["tool_choice"], declared)
        return cls(
            messages=_match_results(messages),
            prefill=prefill,
            tools=tools,
            callable_tools=callable_tools,
            tool_choice=tool_choice,
            parallel_calls=body["parallel_tool_calls"].optional(bool) is not False,
            response_format=_response_format(body["response_format"]),
            effort=_effort(body),
        )


def _message(source: Field, declared: dict[str, Tool]) -> Message:
    source.required(dict)
    role = source["role"].choice(_ROLES).replace("developer", "system")
    message = Message(source, role, _parts(source["content"]), source["name"].optional(str) or "")
    if source["tools"].value is not None:
        if role != "system":
            raise source["tools"].refusal("only a system message may declare tools")
        message.tools = _tools(source["tools"], declared)
        if message.tools and message.parts:
            raise source["content"].refusal("a message that declares tools must have no content")
    if role == "assistant":
        reasoning = source["reasoning_content"].optional(str) or source["reasoning"].optional(str)
        message.reasoning = reasoning or ""
        message.calls = [_call(call) for call in source["tool_calls"]]
    elif source["tool_calls"].value:
        raise source["tool_calls"].refusal("only an assistant message may call tools")
    if role == "tool":
        source["tool_call_id"].required(str)
    return message


def _parts(content: Field) -> list[Part]:
    if isinstance(content.value, str):
        return [content.value] if content.value else []
    if not isinstance(content.value, list | None):
        raise content.error("it must be a string or a list of parts")
    return [part for source in content if (part := _part(source)) != ""]


def _part(source: Field) -> Part:
    source.required(dict)
    # JSON cannot spell these types, so only a Python caller can name a file this way.
    if isinstance(source["image"].value, Image.Image | bytes | Path):
        return source["image"]
    if source["type"].choice(("text", "image_url")) == "text":
        return source["text"].required(str)
    url = source["image_url"]
    url = url if isinstance(url.value, str) else url["url"]
    url.required(str)
    return url


def _call(source: Field) -> Call:
    source.required(dict)
    function = source["function"]
    arguments = function["arguments"].bounded().value
    if not isinstance(arguments, str | dict):
        arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
    return Call(source["id"].optional(str), function["name"].required(str), arguments)


def _tools(source: Field, declared: dict[str, Tool]) -> list[Tool]:
    """Adds the tools to `declared`, which holds those of the whole request."""
    tools = []
    for item in source:
        if len(declared) == MAX_TOOLS:
            raise source.refusal(f"the request declares more than the limit of {MAX_TOOLS} tools")
        item.required(dict)
        item["type"].choice(("function",))
        function = item["function"]
        function.required(dict)
        name = function["name"].required(str)
        if not _TOOL_NAME.fullmatch(name):
            raise function["name"].error(f"it must match {_TOOL_NAME.pattern}")
        if name in declared:
            raise function["name"].error("that name is already declared")
        function["description"].optional(str)
        function["parameters"].optional(dict)
        strict = bool(function["strict"].optional(bool))
        declared[name] = Tool(item.bounded().value, name, function["parameters"], strict)
        tools.append(declared[name])
    return tools


def _tool_choice(choice: Field, declared: dict[str, Tool]) -> tuple[str, list[Tool]]:
    if isinstance(choice.value, dict):
        choice["type"].choice(("function",))
        name = choice["function"]["name"]
        if name.required(str) not in declared:
            raise name.error("no tool has that name")
        return "required", [declared[name.value]]
    mode = "auto" if choice.value is None else choice.choice(("auto", "none", "required"))
    if mode == "required" and not declared:
        raise choice.error("that needs at least one tool")
    return mode, [] if mode == "none" else list(declared.values())


def _response_format(source: Field) -> ResponseFormat | None:
    if source.value is None:
        return None
    kind = source["type"].choice(("text", "json_object", "json_schema"))
    if kind == "text":
        return None
    if kind == "json_object":
        return ResponseFormat(kind, Field({"type": "object"}, source.path), strict=True)
    wrapper = source["json_schema"]
    wrapper.required(dict)
    if not wrapper["name"].required(str):
        raise wrapper["name"].error("it must not be empty")
    wrapper["schema"].required(dict)
    strict = wrapper["strict"].optional(bool) is not False
    return ResponseFormat(kind, wrapper["schema"].bounded(), strict)


def _effort(body: Field) -> str | None:
    """Whether to think, and how hard, each come from the first source that says."""
    kwargs, thinking = body["chat_template_kwargs"], body["thinking"]
    switches = [kwargs["thinking"].optional(bool), kwargs["enable_thinking"].optional(bool)]
    if thinking.value is not None:
        kind = thinking["type"]
        switches.append(kind.value is None or kind.choice(("enabled", "disabled")) == "enabled")
    level = "max"
    if body["reasoning_effort"].value is not None:
        level = body["reasoning_effort"].choice(("none", *_EFFORTS, *_EFFORT_ALIASES))
    if not next((switch for switch in switches if switch is not None), level != "none"):
        return None
    for effort in (kwargs["thinking_effort"], thinking["effort"]):
        if effort.value is not None:
            return effort.choice(_EFFORTS)
    return "max" if level == "none" else _EFFORT_ALIASES.get(level, level)


def _continues(body: Field, messages: list[Message]) -> bool:
    *history, last = messages
    for message in history:
        if message.source["partial"].optional(bool):
            raise message.source["partial"].refusal("only the final message can be continued")
    for flag in (last.source["partial"], body["continue_final_message"]):
        if flag.optional(bool):
            if last.role != "assistant" or last.calls:
                raise flag.refusal("only an assistant message without tool_calls can be continued")
            return True
    if body["add_generation_prompt"].optional(bool) is False:
        raise body["add_generation_prompt"].error("that needs continue_final_message")
    return False


def _match_results(messages: list[Message]) -> list[Message]:
    """Name and number the tool results, and put each run of them in the order of its calls."""
    ordered: list[Message] = []
    calls: list[Call] = []
    positions: dict[str | None, int] = {}
    count = 0
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results:
            matched = all(_call_id(result) in positions for result in run)
            if matched:
                run.sort(key=lambda result: positions[_call_id(result)])
            for result in run:
                result.index = count = count + 1
                if matched:
                    result.name = calls[positions[_call_id(result)]].name
                elif not result.name and count <= len(calls):
                    result.name = calls[count - 1].name
                elif not result.name:
                    raise result.source["tool_call_id"].error(
                        "the results do not match the last assistant message's calls, "
                        "and this one has no name"
                    )
        elif turns := [message for message in run if message.role == "assistant"]:
            calls, count = turns[-1].calls, 0
            positions = {call.id: n for n, call in reversed(list(enumerate(calls)))}
        ordered += run
    return ordered


def _call_id(result: Message) -> str:
    return result.source["tool_call_id"].value

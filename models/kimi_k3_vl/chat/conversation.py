"""What decides a reply's prompt and grammar. Each API translates its requests into this."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, Self

from kimi_k3_vl.errors import RequestError

MAX_TOOLS = 1024

Effort = Literal["low", "high", "max"]
EffortName = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]

_TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,255}")
_EFFORTS = {"minimal": "low", "low": "low", "medium": "high", "high": "high"}  # Others mean max.


@dataclass(frozen=True)
class Located:
    """A value and its path in the request, so that a later stage can name it in a refusal."""

    value: Any
    path: str = ""

    def refusal(self, problem: str, cause: str | None = None) -> RequestError:
        return RequestError(
            f"{self.path}: {problem}", self.path, f"{self.path}: {cause or problem}"
        )


Part = str | Located  # A part is text, or the source of an image.


@dataclass(frozen=True)
class Tool:
    declaration: dict[str, Any]  # The prompt spells this out, so it has no defaults filled in.
    name: str
    parameters: Located
    strict: bool
    name_path: str

    @classmethod
    def function(
        cls, name: Located, description: str | None, parameters: Located, strict: bool | None
    ) -> Self:
        """Declares a function in the form that the model was trained on."""
        fields = {"description": description, "parameters": parameters.value, "strict": strict}
        function = {"name": name.value} | {k: v for k, v in fields.items() if v is not None}
        declaration = {"type": "function", "function": function}
        return cls(declaration, name.value, parameters, bool(strict), name.path)


@dataclass(frozen=True)
class ToolChoice:
    mode: str = "auto"  # or "none" or "required"
    names: Sequence[Located] | None = None  # If they are given, only these tools may be called.


@dataclass(frozen=True)
class Call:
    id: str | None
    name: str
    arguments: str  # This should be a JSON object, but a model can write anything.


@dataclass
class Message:
    role: str  # "system", "user", "assistant" or "tool"
    path: str  # This is where the request has its content.
    parts: list[Part] = field(default_factory=list)
    name: str = ""  # This names the speaker, or in a tool result, the tool.
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    call_id: Located = field(default=Located(None))  # A tool result answers this call.
    index: int = 0  # A turn's tool results are numbered from 1.

    def refusal(self, problem: str) -> RequestError:
        return Located(None, self.path).refusal(problem)


@dataclass(frozen=True)
class ResponseFormat:
    type: str  # "json_object" or "json_schema"
    schema: Located
    strict: bool

    @classmethod
    def any_object(cls, path: str) -> Self:
        return cls("json_object", Located({"type": "object"}, path), strict=True)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    prefill: Message | None  # The reply continues this final assistant message.
    tools: list[Tool]  # These are the request's own, without those of system messages.
    callable_tools: list[Tool]
    tool_choice: str
    parallel_calls: bool
    response_format: ResponseFormat | None
    effort: str | None  # It is None when thinking is off.
    thinking_budget: int | None  # Reasoning is ended after this many tokens.
    is_constrained: bool  # The reply needs a grammar.
    path: str  # This is the request's name for its list of messages.

    @classmethod
    def build(
        cls,
        messages: list[Message],
        *,
        continues: bool = False,
        tools: list[Tool],
        tool_choice: ToolChoice,
        parallel_calls: bool,
        response_format: ResponseFormat | None,
        effort: str | None,
        thinking_budget: int | None = None,
        path: str = "messages",
    ) -> Self:
        """Checks what no single field shows: tool names, the choice among them, and results."""
        if not messages:
            raise RequestError(f"{path}: there must be at least one", path)
        declared = _declared([*tools, *(tool for message in messages for tool in message.tools)])
        allowed = _callable(tool_choice, declared)
        return cls(
            messages=_match_results(messages[:-1] if continues else messages),
            prefill=messages[-1] if continues else None,
            tools=tools,
            callable_tools=allowed,
            tool_choice=tool_choice.mode,
            parallel_calls=parallel_calls,
            response_format=response_format,
            effort=effort,
            thinking_budget=thinking_budget,
            is_constrained=bool(
                response_format
                or tool_choice != ToolChoice()
                or any(tool.strict or not parallel_calls for tool in allowed)
            ),
            path=path,
        )

    @property
    def first_channel(self) -> str:
        """The element that the prompt leaves open."""
        return "think" if self.effort and self.prefill is None else "response"

    def images(self) -> Iterator[Located]:
        for message in [*self.messages, self.prefill] if self.prefill else self.messages:
            yield from (part for part in message.parts if isinstance(part, Located))


def resolve_effort(switches: Sequence[bool | None], names: Sequence[str | None]) -> str | None:
    """Whether to think, and how hard, each come from the first source that gives a value."""
    given = [name for name in names if name is not None]
    if not next((on for on in switches if on is not None), given[:1] != ["none"]):
        return None
    return _EFFORTS.get(next((name for name in given if name != "none"), "max"), "max")


def _declared(tools: list[Tool]) -> dict[str, Tool]:
    if len(tools) > MAX_TOOLS:
        raise RequestError(f"tools: there are more than the limit of {MAX_TOOLS}", "tools")
    declared: dict[str, Tool] = {}
    for tool in tools:
        name = Located(tool.name, tool.name_path)
        if not _TOOL_NAME.fullmatch(tool.name):
            raise name.refusal(f"it must match {_TOOL_NAME.pattern}")
        if declared.setdefault(tool.name, tool) is not tool:
            raise name.refusal("that name is already declared")
    return declared


def _callable(choice: ToolChoice, declared: dict[str, Tool]) -> list[Tool]:
    allowed = {} if choice.mode == "none" or choice.names is not None else declared
    for name in choice.names or ():
        if name.value not in declared:
            raise name.refusal("no tool has that name")
        allowed[name.value] = declared[name.value]
    if choice.mode == "required" and not allowed:
        raise RequestError("tool_choice: requiring a call needs at least one tool", "tool_choice")
    return list(allowed.values())


def _match_results(messages: list[Message]) -> list[Message]:
    """Names and numbers the tool results, and puts each run of them in the order of its calls."""
    ordered: list[Message] = []
    calls: list[Call] = []
    positions: dict[str | None, int] = {}
    count = 0
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results:
            matched = all(result.call_id.value in positions for result in run)
            if matched:
                run.sort(key=lambda result: positions[result.call_id.value])
            for result in run:
                result.index = count = count + 1
                if matched:
                    result.name = calls[positions[result.call_id.value]].name
                elif not result.name and count <= len(calls):
                    result.name = calls[count - 1].name
                elif not result.name:
                    raise result.call_id.refusal(
                        "the results do not match the last assistant message's calls, "
                        "and this one has no name"
                    )
        elif turns := [message for message in run if message.role == "assistant"]:
            calls, count = turns[-1].calls, 0
            positions = {call.id: n for n, call in reversed(list(enumerate(calls)))}
        ordered += run
    return ordered

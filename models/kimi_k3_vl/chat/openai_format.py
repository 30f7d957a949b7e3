"""Conversations and replies in the format of Chat Completions, which `LLM.chat` also uses."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import BeforeValidator, Field, WrapValidator

from kimi_k3_vl.chat.conversation import (
    Call,
    Conversation,
    Effort,
    EffortName,
    Located,
    Message,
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

_Budget = Annotated[int, Field(ge=0)]


class _TextPart(Model):
    type: Literal["text"]
    text: str


class _RefusalPart(Model):
    type: Literal["refusal"]
    refusal: str


class _ThinkingPart(Model):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _Url(Model):
    url: str


class _ImagePart(Model):
    type: Literal["image_url"]
    image_url: Annotated[_Url, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v)]


def _python_image(data: Any, validate_part: Callable[[Any], Any]) -> Any:
    """JSON cannot spell these types, so only a Python caller can name a file this way."""
    if isinstance(data, dict) and isinstance(data.get("image"), Image.Image | bytes | Path):
        return Located(data["image"])
    return validate_part(data)


_Part = Annotated[
    Any, one_of(_TextPart, _ImagePart, _RefusalPart, _ThinkingPart), WrapValidator(_python_image)
]


class _Called(Model):
    name: str
    arguments: Arguments = ""


class _Call(Model):
    id: str | None = None
    function: _Called


class _Message(Model):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[OptionalItems[_Part], or_text(text_part)]
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: OptionalItems[_Call]
    tool_call_id: str | None = None
    tools: Items[JsonObject] | None = None
    partial: bool = False


class _Name(Model):
    name: str


class _Function(_Name):
    description: str | None = None
    parameters: dict[Any, Any] | None = None
    strict: bool = False


class _Tool(Model):
    type: Literal["function"]
    function: _Function


class _NamedChoice(Model):
    type: Literal["function"]
    function: _Name


class _Allowed(Model):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_NamedChoice]


class _AllowedChoice(Model):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


class _Schema(Model):
    name: Annotated[str, Field(min_length=1)]
    schema_: JsonObject = Field(alias="schema")
    strict: bool = True


class _Format(Model):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Any = None


class _Thinking(Model):
    """Moonshot's and Anthropic's controls."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    effort: Any = None  # It is checked only if thinking is on.
    budget_tokens: _Budget | None = None


class _Reasoning(Model):
    """OpenRouter's controls."""

    enabled: bool | None = None
    effort: EffortName | None = None
    max_tokens: _Budget | None = None
    exclude: Literal[False] = False


class _Switches(Model):
    """vLLM's and SGLang's controls, which come at the top level or in `chat_template_kwargs`."""

    enable_thinking: bool | None = None
    thinking_effort: Any = None  # It is checked only if thinking is on.
    reasoning_effort: EffortName | None = None
    thinking_budget: _Budget | None = None


class _TemplateArguments(_Switches):
    thinking: bool | None = None


class _NativeEffort(Model):
    effort: Effort | None = None
    thinking_effort: Effort | None = None


def _as_thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


class _Request(_Switches):
    messages: Items[_Message]
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    tools: OptionalItems[JsonObject]
    tool_choice: Annotated[
        Any, one_of(_NamedChoice, _AllowedChoice, words=("auto", "none", "required"))
    ] = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format | None = None
    thinking: Annotated[_Thinking, BeforeValidator(_as_thinking)] | None = None
    reasoning: _Reasoning = _Reasoning()
    thinking_token_budget: _Budget | None = None
    chat_template_kwargs: _TemplateArguments = _TemplateArguments()


CONVERSATION_FIELDS = frozenset(_Request.model_fields)


def parse_conversation(fields: dict[str, Any]) -> Conversation:
    """Reads only `CONVERSATION_FIELDS`. Raises a RequestError that names the bad field."""
    request = validate(_Request, fields)
    budgets = (
        request.chat_template_kwargs.thinking_budget,
        request.thinking.budget_tokens if request.thinking else None,
        request.reasoning.max_tokens,
        request.thinking_token_budget,
        request.thinking_budget,
    )
    return Conversation.build(
        [_message(each, f"messages[{n}]") for n, each in enumerate(request.messages)],
        continues=_continues(request),
        tools=_tools(request.tools, "tools"),
        tool_choice=_tool_choice(request.tool_choice),
        parallel_calls=request.parallel_tool_calls,
        response_format=_response_format(request.response_format),
        effort=_effort(request),
        thinking_budget=next((budget for budget in budgets if budget is not None), None),
    )


def _message(source: _Message, path: str) -> Message:
    def at(key: str) -> Located:
        return Located(getattr(source, key), f"{path}.{key}")

    role = source.role.replace("developer", "system")
    message, thoughts = Message(role, f"{path}.content", name=source.name), []
    for n, part in enumerate(source.content):
        match part:
            case _TextPart(text=text) | _RefusalPart(refusal=text) if text:
                message.parts.append(text)
            case _ImagePart():
                url = Located(part.image_url.url, f"{message.path}[{n}].image_url.url")
                message.parts.append(url)
            case Located():
                message.parts.append(Located(part.value, f"{message.path}[{n}].image"))
            case _ThinkingPart():
                thoughts.append(part.thinking)
    if source.tools is not None:
        if role != "system":
            raise at("tools").refusal("only a system message may declare tools")
        message.tools = _tools(source.tools, f"{path}.tools")
        if message.tools and message.parts:
            raise message.refusal("a message that declares tools must have no content")
    if role == "assistant":
        message.reasoning = source.reasoning_content or source.reasoning or "".join(thoughts)
        message.calls = [
            Call(c.id, c.function.name, c.function.arguments) for c in source.tool_calls
        ]
    elif source.tool_calls:
        raise at("tool_calls").refusal("only an assistant message may call tools")
    elif thoughts:
        raise message.refusal("only an assistant message may hold thinking")
    if role == "tool":
        message.call_id = at("tool_call_id")
        if source.tool_call_id is None:
            raise message.call_id.refusal("a tool message must have one")
    return message


def _tools(declarations: list[dict[str, Any]], path: str) -> list[Tool]:
    """The prompt spells out each declaration as it was sent, with any keys that are unknown."""
    tools = []
    for n, declaration in enumerate(declarations):
        function, at = (
            validate(_Tool, declaration, f"{path}[{n}]").function,
            f"{path}[{n}].function",
        )
        parameters = Located(function.parameters, f"{at}.parameters")
        tools.append(Tool(declaration, function.name, parameters, function.strict, f"{at}.name"))
    return tools


def _tool_choice(choice: str | _NamedChoice | _AllowedChoice) -> ToolChoice:
    match choice:
        case _NamedChoice():
            name = Located(choice.function.name, "tool_choice.function.name")
            return ToolChoice("required", [name])
        case _AllowedChoice(allowed_tools=allowed):
            names = [
                Located(tool.function.name, f"tool_choice.allowed_tools.tools[{n}].function.name")
                for n, tool in enumerate(allowed.tools)
            ]
            return ToolChoice(allowed.mode, names)
    return ToolChoice(choice)


def _response_format(form: _Format | None) -> ResponseFormat | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_object":
        return ResponseFormat.any_object("response_format")
    path = "response_format.json_schema"
    wrapper = validate(_Schema, form.json_schema, path)
    return ResponseFormat(form.type, Located(wrapper.schema_, f"{path}.schema"), wrapper.strict)


def _effort(request: _Request) -> str | None:
    kwargs, thinking, reasoning = request.chat_template_kwargs, request.thinking, request.reasoning
    switches = [kwargs.thinking, kwargs.enable_thinking]
    switches += [thinking.type != "disabled" if thinking else None]
    switches += [request.enable_thinking, reasoning.enabled]
    names = [kwargs.reasoning_effort, request.reasoning_effort, reasoning.effort]
    if resolve_effort(switches, names) is None:
        return None
    sources = {"chat_template_kwargs": kwargs, "thinking": thinking, "": request}
    checked = [validate(_NativeEffort, vars(each), path) for path, each in sources.items() if each]
    native = [each.effort or each.thinking_effort for each in checked]
    return resolve_effort([True], [*native, *names])


def _continues(request: _Request) -> bool:
    flags = [(m.partial, f"messages[{n}].partial") for n, m in enumerate(request.messages)]
    for flag, path in flags[:-1]:
        if flag:
            raise Located(flag, path).refusal("only the final message can be continued")
    for flag, path in [*flags[-1:], (request.continue_final_message, "continue_final_message")]:
        if flag and request.messages:
            if request.messages[-1].role != "assistant" or request.messages[-1].tool_calls:
                raise Located(flag, path).refusal(
                    "only an assistant message without tool_calls can be continued"
                )
            return True
    if not request.add_generation_prompt:
        raise Located(False, "add_generation_prompt").refusal("false needs continue_final_message")
    return False


def delta(event: Event) -> dict[str, Any]:
    """An event as a piece of a streamed message."""
    match event:
        case Reasoning():
            return {"reasoning_content": event.text}
        case Text():
            return {"content": event.text}
        case CallStart():
            return {"tool_calls": [{"index": event.index, **_call(Call(event.id, event.name, ""))}]}
        case CallArguments():
            return {"tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]}


def assemble(events: Iterable[Event]) -> dict[str, Any]:
    """The assistant message that a reply's events add up to."""
    reply = Reply.of(events)
    message: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = list(map(_call, reply.calls))
    return message


def _call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}

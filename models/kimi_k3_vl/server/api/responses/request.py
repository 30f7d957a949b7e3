"""A request of the Responses API as a conversation."""

import base64
import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from kimi_k3_vl.chat.conversation import (
    Call,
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
from kimi_k3_vl.runner.request import SamplingParams
from kimi_k3_vl.server.api import protocol
from kimi_k3_vl.server.api.protocol import Json, Settings
from kimi_k3_vl.server.service import Service

CUSTOM_KEY = "input"  # The model sees a custom tool as a function with this one argument.
REASONING_ID = "rs_"
OPAQUE = "k3:"  # This server's `encrypted_content` is this, and then the reasoning in base64.

_RESEND = "send the whole conversation in input, with the earlier output items"
_STATEFUL = {
    "previous_response_id": _RESEND,
    "conversation": _RESEND,
    "background": "send stream: true, or wait for the reply",
    "prompt": "send the template's text in instructions",
}
_UNSUPPORTED = {**protocol.CHAT_ONLY, "truncation": ("disabled",), "context_management": ([],)}
_HINTS = {"max_tool_calls", "stream_options", "client_metadata"}
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_KEY: {"type": "string"}},
    "required": [CUSTOM_KEY],
}


class _Text(Model):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


class _Refusal(Model):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class _Image(Model):
    type: Literal["input_image"]
    image_url: str


_Content = Annotated[Items[Annotated[Any, one_of(_Text, _Refusal, _Image)]], or_text(text_part)]


class _Named(Model):
    name: str
    namespace: str = ""

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)


class _Function(Model):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class _CustomFormat(Model):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class _Custom(Model):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: _CustomFormat | None = None


class _Namespace(Model):
    type: Literal["namespace"]
    name: Annotated[str, Field(max_length=256)]
    description: str = ""
    tools: Items[Annotated[Any, one_of(_Function, _Custom)]]


class _Hosted(Model):
    """Codex offers these tools of OpenAI's own service unasked, so they are skipped."""

    type: Literal["web_search", "web_search_preview", "tool_search", "image_generation"]


_Tool = Annotated[Any, one_of(_Function, _Custom, _Namespace, _Hosted)]


class _Message(Model):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class _Thought(Model):
    type: Literal["reasoning"]
    content: OptionalItems[_Text]
    summary: OptionalItems[_Text]
    encrypted_content: str = ""


class _Call(_Named):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    arguments: Arguments = ""
    input: str = ""


class _Output(Model):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content


class _MoreTools(Model):
    type: Literal["additional_tools"]
    tools: Items[_Tool]


class _Absent(Model):
    """An item whose content only a server with a store would have."""

    type: Literal["item_reference", "web_search_call"]
    id: str = ""


_Item = Annotated[
    Any, one_of(_Message, _Thought, _Call, _Output, _MoreTools, _Absent, default="message")
]


class _NamedChoice(_Named):
    type: Literal["function", "custom"]


class _AllowedChoice(Model):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[_NamedChoice]


class _Format(Model):
    type: Literal["text", "json_object"]


class _Schema(Model):
    type: Literal["json_schema"]
    name: str = ""
    schema_: JsonObject = Field(alias="schema")
    strict: bool = True


class _TextConfig(Model):
    format: Annotated[Any, one_of(_Format, _Schema)] = _Format(type="text")


class _ReasoningConfig(Model):
    effort: EffortName | None = None


class _Options(Model):
    """The fields that a response repeats."""

    instructions: str | None = None
    tools: OptionalItems[_Tool]
    tool_choice: Annotated[
        Any, one_of(_NamedChoice, _AllowedChoice, words=("auto", "none", "required"))
    ] = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig = _TextConfig()
    reasoning: _ReasoningConfig = _ReasoningConfig()
    metadata: JsonObject | None = None


class _Request(_Options):
    input: Annotated[Items[_Item], or_text(lambda text: {"role": "user", "content": text})]
    include: OptionalItems[str]


_KNOWN = {*_Request.model_fields, *Settings.model_fields, *_STATEFUL, *_HINTS, "max_output_tokens"}


@dataclass(frozen=True)
class Origin:
    """How the client knows a tool that the model knows by one name."""

    names: Json  # A call's item has this `name`, and perhaps this `namespace`.
    is_custom: bool = False


@dataclass(frozen=True)
class Rendering:
    """What the reply needs to know of its request."""

    stream: bool
    repeated: Json
    repeated_chars: int
    origins: dict[str, Origin]
    opaque_reasoning: bool


def parse(service: Service, fields: Json) -> tuple[Rendering, SamplingParams, Conversation]:
    for name, advice in _STATEFUL.items():
        if fields.get(name):
            raise Located(None, name).refusal(f"this server stores nothing; {advice}")
    protocol.screen(service, fields, _KNOWN, _UNSUPPORTED)
    settings = validate(Settings, fields)
    service.check_model(settings.model)
    fields["logprobs"] = None
    params = protocol.chat_params(service, fields, max_tokens="max_output_tokens")
    request, origins = validate(_Request, fields), dict[str, Origin]()
    if "message.output_text.logprobs" in request.include:
        raise RequestError("include: logprobs are served by /v1/chat/completions only", "include")
    chat = Conversation.build(
        _messages(request, origins),
        tools=list(_tools(request.tools, "tools", origins)),
        tool_choice=_tool_choice(request.tool_choice),
        parallel_calls=request.parallel_tool_calls,
        response_format=_response_format(request.text.format),
        effort=resolve_effort([], [request.reasoning.effort]),
        path="input",
    )
    repeated = request.model_dump(include=set(_Options.model_fields), by_alias=True)
    repeated |= {"temperature": params.temperature, "top_p": params.top_p}
    repeated["max_output_tokens"] = params.max_tokens
    opaque = "reasoning.encrypted_content" in request.include or fields.get("store") is False
    rendering = Rendering(settings.stream, repeated, len(json.dumps(repeated)), origins, opaque)
    return rendering, params, chat


def _messages(request: _Request, origins: dict[str, Origin]) -> list[Message]:
    """Consecutive items of the assistant are one turn, so the prompt repeats what it wrote."""
    instructions = request.instructions
    messages = [Message("system", "instructions", [instructions])] if instructions else []
    for is_turn, group in groupby(_present(request.input), lambda pair: _is_assistants(pair[0])):
        if is_turn:
            messages.append(_turn(list(group)))
            continue
        for item, path in group:
            if isinstance(item, _Message):
                role, at = item.role.replace("developer", "system"), f"{path}.content"
                messages.append(Message(role, at, _parts(item.content, at)))
            elif isinstance(item, _Output):
                call_id, at = Located(item.call_id, f"{path}.call_id"), f"{path}.output"
                messages.append(Message("tool", at, _parts(item.output, at), call_id=call_id))
            elif tools := list(_tools(item.tools, f"{path}.tools", origins)):
                messages.append(Message("system", path, tools=tools))
    return messages


def _present(items: list[Any]) -> Iterator[tuple[Any, str]]:
    """Each item and its path. A conversation can go on without its reasoning, but not its text."""
    for n, item in enumerate(items):
        if not isinstance(item, _Absent):
            yield item, f"input[{n}]"
        elif item.type == "item_reference" and not item.id.startswith(REASONING_ID):
            raise Located(item, f"input[{n}]").refusal(
                "this server stores nothing; send the item itself, as clients do with store: false"
            )


def _is_assistants(item: Any) -> bool:
    return (
        item.role == "assistant" if isinstance(item, _Message) else type(item) in (_Thought, _Call)
    )


def _turn(items: list[tuple[Any, str]]) -> Message:
    turn = Message("assistant", items[0][1])
    turn.reasoning = "".join(_reasoning(item) for item, _ in items if isinstance(item, _Thought))
    for item, path in items:
        if isinstance(item, _Message):
            turn.parts += _parts(item.content, f"{path}.content")
        elif item.type == "function_call":
            turn.calls.append(Call(item.call_id, item.full_name, item.arguments))
        elif item.type == "custom_tool_call":
            arguments = json.dumps({CUSTOM_KEY: item.input}, ensure_ascii=False)
            turn.calls.append(Call(item.call_id, item.full_name, arguments))
    return turn


def _reasoning(item: _Thought) -> str:
    text = "".join(part.text for part in item.content or item.summary)
    if text or not item.encrypted_content.startswith(OPAQUE):
        return text
    try:
        return base64.b64decode(item.encrypted_content[len(OPAQUE) :]).decode()
    except ValueError:
        return ""  # This server did not write it after all.


def _parts(content: list[Any], path: str) -> list[Part]:
    return [
        Located(part.image_url, f"{path}[{n}].image_url") if isinstance(part, _Image) else part.text
        for n, part in enumerate(content)
    ]


def _tools(
    tools: list[Any], path: str, origins: dict[str, Origin], namespace: str = ""
) -> Iterator[Tool]:
    """Flattens the namespaces, and notes in `origins` where each tool came from."""
    for n, tool in enumerate(tools):
        at = f"{path}[{n}]"
        if isinstance(tool, _Namespace):
            yield from _tools(tool.tools, f"{at}.tools", origins, tool.name)
        elif not isinstance(tool, _Hosted):
            names = {"name": tool.name} | ({"namespace": namespace} if namespace else {})
            name = Located(_full_name(namespace, tool.name), f"{at}.name")
            origins[name.value] = Origin(names, isinstance(tool, _Custom))
            if isinstance(tool, _Custom):
                yield Tool.function(name, _described(tool), Located(_CUSTOM_SCHEMA, at), None)
            else:
                parameters = Located(tool.parameters, f"{at}.parameters")
                yield Tool.function(name, tool.description, parameters, tool.strict)


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _described(tool: _Custom) -> str | None:
    """The model is shown a custom tool's grammar, which is not enforced."""
    if not (tool.format and tool.format.definition):
        return tool.description
    rule = f"The input must follow this {tool.format.syntax or 'formal'} grammar:"
    return "\n\n".join(filter(None, [tool.description, rule, tool.format.definition]))


def _tool_choice(choice: str | _NamedChoice | _AllowedChoice) -> ToolChoice:
    match choice:
        case _NamedChoice():
            return ToolChoice("required", [Located(choice.full_name, "tool_choice.name")])
        case _AllowedChoice():
            tools = enumerate(choice.tools)
            names = [Located(tool.full_name, f"tool_choice.tools[{n}].name") for n, tool in tools]
            return ToolChoice(choice.mode, names)
    return ToolChoice(choice)


def _response_format(form: _Format | _Schema) -> ResponseFormat | None:
    if isinstance(form, _Schema):
        return ResponseFormat(form.type, Located(form.schema_, "text.format.schema"), form.strict)
    return ResponseFormat.any_object("text.format") if form.type == "json_object" else None

"""A conversation as token ids. Each piece of text is tokenized alone, and never as control."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from kimi_k3_vl.chat.conversation import Call, Conversation, Located, Message, Part, Tool
from kimi_k3_vl.chat.markup import Markup, control_id, escape, split_arguments
from kimi_k3_vl.chat.tokenizer import Tokenizer

# The model was trained on these exact texts.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n{}\n```"
_MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\n"
    "Here are the specs for the extended tools.\n\n```json\n{}\n```"
)
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
_TOOL_CHOICE = "The system is invoked with `tool_choice={}`.\nYou {} in the next message."
_DUTIES = {"required": "MUST call tools", "none": "MUST NOT call any tools"}
_FORMAT = (
    "The system is invoked with `response_format={}`.\nYour response must be raw JSON data "
    "without markdown code blocks (```json) or any additional formatting."
)
_SCHEMA = "\nThe JSON data must match the following schema:\n```json\n{}\n```"

Pieces = Iterator[int | Part]  # A piece is a control id, text, or an image.


def encode(
    conversation: Conversation,
    tokenizer: Tokenizer,
    measure: Callable[[Located], tuple[int, int]],
    check_length: Callable[[int], None] = lambda length: None,
) -> list[int]:
    """The prompt, with one placeholder an image. `measure` gives an image's width and height.

    `check_length` is called as the prompt grows, and raises an error to stop the work early.
    """
    ids: list[int] = []
    for block in _blocks(conversation, tokenizer, measure):
        ids += block
        check_length(len(ids))
    return ids


def _blocks(
    conversation: Conversation, tokenizer: Tokenizer, measure: Callable[[Located], tuple[int, int]]
) -> Iterator[list[int]]:
    for piece in _Writer(Markup.of(tokenizer), conversation).prompt():
        if isinstance(piece, int):
            yield [piece]
        elif isinstance(piece, str):
            yield from tokenizer.encode_blocks(piece, allow_control=False)
        else:
            width, height = measure(piece)
            yield [control_id(tokenizer, "media_begin")]
            yield tokenizer.encode(f"image {width}x{height}", allow_control=False)
            yield [control_id(tokenizer, f"media_{name}") for name in ("content", "pad", "end")]


class _Writer:
    def __init__(self, markup: Markup, conversation: Conversation) -> None:
        self.markup = markup
        self.conversation = conversation

    def prompt(self) -> Pieces:
        chat = self.conversation
        if chat.tools:
            yield from self.declaration(_TOOLS, chat.tools)
        if chat.effort:
            yield from self.notice("thinking-effort", _EFFORT.format(chat.effort))
        for message in chat.messages:
            if message.tools:
                yield from self.declaration(_MORE_TOOLS, message.tools)
            else:
                yield from self.message(message)
        if duty := _DUTIES.get(chat.tool_choice):
            yield from self.notice("tool-choice", _TOOL_CHOICE.format(chat.tool_choice, duty))
        if form := chat.response_format:
            text = _FORMAT.format(form.type)
            if form.type == "json_schema":
                text += _SCHEMA.format(_canonical(form.schema.value))
            yield from self.notice("response-format", text)
        if chat.prefill:
            yield from self.beginning(chat.prefill)
        else:
            yield from self.open("message", role="assistant")
            yield from self.open(chat.first_channel)

    def message(self, message: Message) -> Pieces:
        yield from self.beginning(message)
        if message.role == "assistant":
            yield from self.close("response")
        if message.calls:
            yield from self.open("tools")
            for index, call in enumerate(message.calls, 1):
                yield from self.call(call, index)
            yield from self.close("tools")
        yield from self.close("message")
        yield self.markup.end_of_msg

    def beginning(self, message: Message) -> Pieces:
        """A message up to the end of its content."""
        attributes = {"name": message.name} if message.name else {}
        if message.role == "tool":
            attributes = {"tool": message.name, "index": str(message.index)}
        yield from self.open("message", role=message.role, **attributes)
        if message.role == "assistant":
            if self.conversation.effort:
                yield from self.element("think", message.reasoning)
            yield from self.open("response")
        yield from message.parts

    def call(self, call: Call, index: int) -> Pieces:
        yield from self.open("call", tool=call.name, index=str(index))
        arguments = split_arguments(call.arguments)
        if arguments is None:
            yield from self.element("json", call.arguments, type="object")
        for argument in arguments or ():
            yield from self.element("argument", argument.body, key=argument.key, type=argument.type)
        yield from self.close("call")

    def declaration(self, template: str, tools: list[Tool]) -> Pieces:
        listed = ",".join(_canonical(tool.declaration) for tool in tools)
        return self.notice("tool-declare", template.format(f"[{listed}]"))

    def notice(self, kind: str, text: str) -> Pieces:
        yield from self.element("message", text, role="system", type=kind)
        yield self.markup.end_of_msg

    def element(self, tag: str, body: str, **attributes: str) -> Pieces:
        yield from self.open(tag, **attributes)
        yield body
        yield from self.close(tag)

    def open(self, tag: str, **attributes: str) -> Pieces:
        yield from (self.markup.open, tag)
        for key, value in attributes.items():
            yield from (f" {key}", '="', escape(value), '"')
        yield self.markup.sep

    def close(self, tag: str) -> Pieces:
        yield from (self.markup.close, tag, self.markup.sep)


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)

"""The grammar of an assistant turn: its channels, its content and its tool calls."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from kimi_k3_vl.chat.conversation import Conversation, Located, ResponseFormat, Tool
from kimi_k3_vl.chat.grammar.budget import MAX_PROPERTIES, MAX_SCHEMA_BYTES, Budget, SchemaError
from kimi_k3_vl.chat.grammar.cases import kinds_of
from kimi_k3_vl.chat.grammar.characters import ATTRIBUTE, BARE, JSON
from kimi_k3_vl.chat.grammar.objects import in_any_order
from kimi_k3_vl.chat.grammar.rules import EMPTY, Rules, literal
from kimi_k3_vl.chat.grammar.schema import NUMBERS, Schema
from kimi_k3_vl.chat.grammar.values import Container, Values
from kimi_k3_vl.chat.markup import Markup

_STRING = frozenset({"string"})
_ELEMENT_TYPES = {
    name: NUMBERS if name == "number" else frozenset({name})
    for name in ("string", "number", "boolean", "null", "object", "array")
}
_BYTES_A_TOOL = 50  # A call's own rules take as long to write as this much of a schema.
_INDENTATION = r"[ \t\r\n]{0,64}"


def turn_grammar(chat: Conversation, markup: Markup, budget: Budget, indented: bool) -> str:
    """`indented` lets the content hold newlines, as the partial message that it continues does."""
    _admit(chat, budget)
    return _Turn(markup, budget).grammar(chat, indented)


def _admit(chat: Conversation, budget: Budget) -> None:
    """Holds the strict schemas to the limits on size, and grants time in proportion to it."""
    sources = [tool.parameters for tool in chat.callable_tools if tool.strict]
    if chat.response_format and chat.response_format.strict:
        sources.append(chat.response_format.schema)
    size = properties = 0
    for source in sources:
        size += len(json.dumps(source.value))
        properties += _count_properties(source.value)
        limits = (size, MAX_SCHEMA_BYTES, "bytes"), (properties, MAX_PROPERTIES, "properties")
        with _refusing(source):
            for count, limit, unit in limits:
                if count > limit:
                    raise SchemaError(
                        f"the strict schemas have more than the limit of {limit} {unit}"
                    )
    budget.grant(size + _BYTES_A_TOOL * len(chat.callable_tools))


def _count_properties(value: Any) -> int:
    if not isinstance(value, dict):
        return sum(map(_count_properties, value)) if isinstance(value, list) else 0
    lists = (value.get(key) for key in ("properties", "patternProperties", "required"))
    own = max((len(keys) for keys in lists if isinstance(keys, dict | list)), default=0)
    return own + sum(map(_count_properties, value.values()))


@contextmanager
def _refusing(source: Located) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        way_out = "A schema with strict set to false is not enforced"
        raise source.refusal(f"{error}. {way_out}", error.cause) from None


class _Turn:
    def __init__(self, markup: Markup, budget: Budget) -> None:
        self._markup = markup
        self._rules = Rules(budget)
        self._values = Values(self._rules)
        self._free_arguments = self._arguments(Schema(True))

    def grammar(self, chat: Conversation, indented: bool) -> str:
        """The turn after the text of a free first channel. An end token may follow any match.

        Closing tags are optional wherever the parser does not need them.
        """
        rules = self._rules
        content = chat.response_format and self._content(chat.response_format, indented)
        end, leave_response = f"{self._close('message')}?", f"{self._close('response')}?"
        tools = []
        if calls := list(map(self._call, chat.callable_tools)):
            repeated = rules.rule(*calls) + ("+" if chat.parallel_calls else "")
            section = f"{self._open(literal('tools'))} {repeated} {self._close('tools')}? {end}"
            tools = [rules.rule(section)]
        endings = tools if chat.tool_choice == "required" else [*tools, end]
        response = rules.rule(
            f"{content or rules.terminal('/(?s:.*)/')} {leave_response} {rules.rule(*endings)}",
            *(f"{leave_response} {section}" for section in tools),
        )
        if chat.first_channel == "response":
            return rules.grammar(response)
        answer = f"{self._open(literal('response'))} {response}"
        after = rules.rule(answer, *(tools if content else endings))
        return rules.grammar(f"{self._close('think')}? {after}")

    def _content(self, form: ResponseFormat, indented: bool) -> str:
        values = Values(self._rules, _INDENTATION) if indented else self._values
        schema = form.schema.value
        if not form.strict:
            schema = {"type": "object"} if schema.get("type") == "object" else {}
        with _refusing(form.schema):
            return values.document(Schema(schema))

    def _call(self, tool: Tool) -> str:
        arguments = EMPTY if tool.strict else self._free_arguments
        if tool.strict and tool.parameters.value is not None:
            with _refusing(tool.parameters):
                arguments = self._arguments(Schema(tool.parameters.value))
        tag = self._open(literal(f'call tool="{tool.name}" index="'), '/[1-9][0-9]{0,3}"/')
        return f"{tag} {arguments} {self._close('call')}"

    def _arguments(self, schema: Schema) -> str:
        """An element for each argument, which is how the model was trained to call."""
        values = self._values
        cases = values.cases.of([schema])
        objects = {values.container(case): case for case in cases if "object" in kinds_of(case)}
        if cases and not objects:
            raise schema.error("a tool's arguments must be an object")
        members = [values.members(case, top, self._element) for top, case in objects.items()]
        values.finish(set(objects))
        for top, each in zip(objects, members, strict=True):
            self._rules.define(top.rule, [in_any_order(self._rules, each)])
        rule = self._rules.rule(*(top.rule for top in objects))
        values.require(rule, schema)
        return rule

    def _element(
        self, key: Sequence[Schema], value: Sequence[Schema], inner: set[Container]
    ) -> str:
        """The opening tag is split after its key, so that the parser weighs each key only once."""
        values, options = self._values, []
        name = values.value(key, set(), _STRING, ATTRIBUTE)
        kinds = frozenset().union(*map(kinds_of, values.cases.of(value)))
        for element_type, allowed in _ELEMENT_TYPES.items():
            if allowed & kinds:
                body = values.value(value, inner, allowed, BARE if allowed == _STRING else JSON)
                ending = self._rules.terminal(literal(f' type="{element_type}"'))
                options.append(f"{ending} <[{self._markup.sep}]> {body}")
        typed = self._rules.rule(*options) if options else values.value(value, inner)
        start = self._rules.terminal(literal("argument key="))
        return f"<[{self._markup.open}]> {start} {name} {typed} {self._close('argument')}"

    def _open(self, *text: str) -> str:
        name = self._rules.terminal(" ".join(text))
        return f"<[{self._markup.open}]> {name} <[{self._markup.sep}]>"

    def _close(self, name: str) -> str:
        text = self._rules.terminal(literal(name))
        return self._rules.rule(f"<[{self._markup.close}]> {text} <[{self._markup.sep}]>")

import functools
import json

import numpy as np
import pytest

from kimi_k3_vl.chat.grammar.constraint import Grammars
from kimi_k3_vl.chat.openai_format import assemble, parse_conversation
from kimi_k3_vl.chat.parser import ReplyParser
from kimi_k3_vl.errors import RequestError
from tests.chat.grammar.schemas import SCHEMAS, WHOLE_ONLY, holding
from tests.chat.support import (
    ANSWER,
    BOS,
    CASES,
    CLOSE,
    END,
    EOS,
    FINISH,
    OPEN,
    argument,
    call,
    calls,
    json_schema,
    needs_real_tokenizer,
    real_tokenizer,
    small_tokenizer,
    tag,
    tool,
    user,
)

Validator = pytest.importorskip("jsonschema").Draft202012Validator

JSON = {"type": "json_object"}
VOCABULARY = 520  # a model's may be larger than its tokenizer's


@functools.cache
def grammars():
    return Grammars(small_tokenizer(), VOCABULARY)


def constrain(**fields):
    return grammars().compile(parse_conversation({"messages": [user()], **fields}))


def strictly(parameters, **fields):
    tools = [tool(parameters=parameters, strict=True)]
    return constrain(tools=tools, reasoning_effort="none", **fields)


def accepts(constraint, text, tokenizer=None):
    constraint = constraint.fork()
    for token in (tokenizer or small_tokenizer()).encode(text):
        if not constraint.allowed()[token]:
            return False
        constraint.advance(token)
    return True


def wander(constraint, rng):
    """A model that picks at random among the allowed tokens, with a taste for closing things."""
    constraint, parser = constraint.fork(), ReplyParser(small_tokenizer(), "response")
    weights = np.ones(VOCABULARY)
    weights[[*b'"]},/', OPEN, CLOSE, END]] = 60, 20, 20, 5, 0.1, 60, 60, 200
    deltas, ids = [], []
    while not ids or ids[-1] not in (END, EOS):
        odds = weights * constraint.allowed()
        ids.append(int(rng.choice(VOCABULARY, p=odds / odds.sum())))
        constraint.advance(ids[-1])
        deltas += parser.push(ids[-1])
        assert len(ids) < 5000
    return assemble(deltas), small_tokenizer().decode(ids)


def validate(text, schema):
    Validator(schema, format_checker=Validator.FORMAT_CHECKER).validate(json.loads(text))


def test_a_request_that_asks_for_nothing_has_no_grammar():
    assert constrain(tools=[tool()], response_format={"type": "text"}) is None


@pytest.mark.parametrize("fields", [{"response_format": JSON}, {"tool_choice": "required"}])
def test_reasoning_is_never_masked_and_cannot_end_the_turn(fields):
    constraint = constrain(tools=[tool()], **fields)
    for token in (0xFF, 0x80, ord("{"), 300):
        assert constraint.allowed().nonzero()[0].tolist() == [*range(BOS), OPEN, CLOSE]
        constraint.advance(token)


@pytest.mark.parametrize("opening", [ANSWER, tag("response")])
def test_json_is_enforced_whether_or_not_think_was_closed(opening):
    constraint = constrain(response_format=JSON)
    assert accepts(constraint, "Hm" + opening + '{"a": [1, 2],"b":{ }}' + FINISH)
    for content in ("Sure", "```", "[1]", " {}", "{\n", "{}x", "{" + FINISH, FINISH):
        assert not accepts(constraint, "Hm" + opening + content)


@pytest.mark.parametrize("end", ["<|end_of_msg|>", "[EOS]"])
def test_either_end_token_finishes_a_grammar_and_neither_cuts_it_short(end):
    constraint = constrain(response_format=JSON, reasoning_effort="none")
    assert accepts(constraint, "{}" + tag("/response") + tag("/message") + end)
    assert not accepts(constraint, "{" + end)


def test_required_lets_the_model_finish_its_channel_and_then_forces_a_declared_call():
    constraint = constrain(tools=[tool("f"), tool("g")], tool_choice="required")
    start = "Hm" + ANSWER + "Let me see."
    assert accepts(constraint, start + calls(call("g", argument("any", "array", "[1]")), call("f")))
    for ending in (FINISH, "[EOS]", "<|end_of_msg|>", calls(), calls(call("h"))):
        assert not accepts(constraint, start + ending)


def test_none_allows_an_answer_and_no_call():
    constraint = constrain(tools=[tool()], tool_choice="none")
    assert accepts(constraint, ANSWER + "No." + FINISH)
    assert not accepts(constraint, ANSWER + calls(call("f")))
    assert not accepts(constraint, tag('call tool="f" index="1"'))


def test_a_named_choice_forces_that_tool():
    constraint = constrain(tools=[tool("f"), tool("g")], tool_choice=tool("g"))
    assert accepts(constraint, ANSWER + calls(call("g")))
    assert not accepts(constraint, ANSWER + calls(call("f")))


def test_parallel_calls_can_be_turned_off():
    constraint = constrain(tools=[tool()], parallel_tool_calls=False)
    assert accepts(constraint, ANSWER + calls(call("f")))
    assert not accepts(constraint, ANSWER + calls(call("f"), call("f")))


def test_a_reply_under_a_format_may_be_a_call_with_no_content():
    constraint = constrain(tools=[tool()], response_format=JSON)
    assert accepts(constraint, ANSWER + calls(call("f")))
    assert not accepts(constraint, ANSWER + "Calling.")


def test_a_schema_is_strict_unless_it_says_otherwise():
    schema = holding({"type": "integer"})
    for strict, enforced in ((None, True), (True, True), (False, False)):
        constraint = constrain(response_format=json_schema(schema, strict=strict))
        assert accepts(constraint, ANSWER + '{"other": 1}' + FINISH) != enforced
        assert not accepts(constraint, ANSWER + "{x")


@pytest.mark.parametrize("start", ['{"a":', '{\n  "a":'])
def test_a_partial_message_is_continued_inside_its_json(start):
    messages = [user(), {"role": "assistant", "content": start, "partial": True}]
    constraint = constrain(messages=messages, response_format=JSON)
    assert accepts(constraint, " 1}" + FINISH) and not accepts(constraint, "}")


def test_a_partial_message_that_cannot_become_json_is_refused():
    messages = [user(), {"role": "assistant", "content": "Sure", "partial": True}]
    with pytest.raises(RequestError, match=r"messages\[1\].content"):
        constrain(messages=messages, response_format=JSON)


@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_strict_tool_allows_meets_its_schema(name):
    constraint = strictly(SCHEMAS[name], tool_choice="required", parallel_tool_calls=False)
    rng = np.random.default_rng(0)
    for _ in range(8):
        message, text = wander(constraint, rng)
        validate(message["tool_calls"][0]["function"]["arguments"], SCHEMAS[name])
        assert (tag('json type="object"') in text) == (name in WHOLE_ONLY)


@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_a_format_allows_is_bare_json_that_meets_its_schema(name):
    constraint = constrain(response_format=json_schema(SCHEMAS[name]), reasoning_effort="none")
    rng = np.random.default_rng(0)
    for _ in range(4):
        content = wander(constraint, rng)[0]["content"]
        validate(content, SCHEMAS[name])
        assert not set(content) & set("\n\t")


def test_strict_arguments_come_in_any_order_but_once_each():
    properties = {"a": {"type": "string"}, "b": {"type": "integer"}, "c": {"type": "null"}}
    constraint = strictly({"properties": properties, "required": ["b"]})
    a, b, c = (
        argument("a", "string", 'x\n"'),
        argument("b", "number", "1"),
        argument("c", "null", "null"),
    )
    for elements in ([b], [a, b, c], [c, b, a], [b, argument("extra", "boolean", "true")]):
        assert accepts(constraint, calls(call("f", *elements)))
    for elements in ([], [a], [b, b], [b, argument("a", "number", "1")]):
        assert not accepts(constraint, calls(call("f", *elements)))
    assert accepts(constraint, "No call is needed." + FINISH)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": "^https://"}, "https://a\nb", "xhttps://"),
        ({"pattern": r"\.py$"}, "a/b.py", "a.pyc"),
        ({"pattern": r"\d\$"}, "a1$b", "a١$b"),
        ({"minLength": 2, "maxLength": 3}, '🌊"\n', "abcd"),
        ({"enum": ["", "a", "ab"]}, "", "abc"),
        ({"format": "date"}, "2024-02-29", "2100-02-29"),
        ({"format": "date-time"}, "2026-12-31T23:59:59.5+01:00", "2026-11-31T00:00:00Z"),
        ({"format": "uri"}, "https://example.com/a%20b?c=d#e", "not a uri"),
        ({"format": "binary", "maxLength": 5_000_000}, "anything", None),
    ],
)
def test_a_string_argument_is_bare_text_held_to_its_keywords(schema, good, bad):
    constraint = strictly(holding({"type": "string", **schema}))
    assert accepts(constraint, calls(call("f", argument("value", "string", good))))
    assert not bad or not accepts(constraint, calls(call("f", argument("value", "string", bad))))


CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(20_000)} | {"20000": {}}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (holding({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (holding({"type": "text"}), "text"),
        (holding({"type": "integer", "minimum": 2, "maximum": 1}), "unsatisfiable"),
        (holding({"$ref": "#/$defs/absent"}), "absent"),
        (holding({"$ref": "urn:example:schema"}), "urn:example"),
        (holding({"type": "string", "pattern": "(?=a)"}), "regex"),
        ({"$ref": "#/$defs/0", "$defs": CHAIN}, "limit of 10000 levels"),
        ({"properties": dict.fromkeys(map(str, range(5001)), True)}, "limit of 5000 properties"),
        ({"type": "string"}, "object"),
    ],
)
def test_a_strict_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, cause):
    with pytest.raises(RequestError, match=rf"tools\[0\].function.parameters.*{cause}"):
        strictly(schema)


def test_references_nearly_as_deep_as_the_limit_do_not_overflow_the_stack():
    def link(n):
        return functools.reduce(
            lambda inner, _: {"type": "array", "items": inner}, range(7), {"$ref": f"#/$defs/{n}"}
        )

    parts = {str(n): link(n + 1) for n in range(900)} | {"900": {}}
    assert accepts(strictly(holding(link(0), **{"$defs": parts})), "Done" + FINISH)


@needs_real_tokenizer
def test_the_real_vocabulary_allows_calls_as_moonshot_tokenizes_them():
    case = next(case for case in CASES["parse"] if case["name"] == "call_with_all_types")
    kinds = {"cmd": "string", "n": "number", "on": "boolean", "list": "array", 'k"&': "string"}
    schema = {"properties": {k: {"type": kind} for k, kind in kinds.items()}}
    schema["properties"] |= {"nil": {}, "obj": {}, "digits": {}}
    request = {"messages": [user()], "tools": [tool("shell", schema, strict=True)]}
    constraint = Grammars(real_tokenizer(), 163840).compile(parse_conversation(request))
    for token in case["token_ids"][:-1]:
        assert constraint.allowed()[token]
        constraint.advance(token)
    assert constraint.allowed().nonzero()[0].tolist() == [163585, 163586]

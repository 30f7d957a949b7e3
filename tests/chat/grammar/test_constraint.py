import pytest

from kimi_k3_vl.chat.grammar import constraint as module
from kimi_k3_vl.errors import RequestError
from tests.chat.grammar.schemas import STRING, holding
from tests.chat.grammar.support import (
    accepts,
    accepts_value,
    assert_contents_validate,
    constrain,
    formatted,
    strictly,
)
from tests.chat.support import (
    ANSWER,
    BOS,
    CASES,
    CLOSE,
    FINISH,
    OPEN,
    argument,
    call,
    calls,
    json_schema,
    needs_real_tokenizer,
    tag,
    tool,
    user,
)

JSON = {"type": "json_object"}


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


@pytest.mark.parametrize("most", [5 * 1024, 5000])
def test_a_large_max_length_holds_to_the_character(most):
    schema = {**STRING, "maxLength": most}
    content, strict = formatted(schema), strictly(holding(schema))
    for length in (1023, 1024, most, most + 1):
        text = ('thin"é' * most)[:length]
        assert accepts_value(content, text) == (length <= most)
        element = argument("value", "string", text)
        assert accepts(strict, calls(call("f", element))) == (length <= most)


def test_a_reply_that_outgrows_the_lexer_goes_on_a_byte_at_a_time(monkeypatch):
    monkeypatch.setattr(module, "_LEXER_STATES", 60)
    schema = holding({**STRING, "minLength": 30, "maxLength": 40})
    constraint = formatted(schema)
    for byte in b'{"value": "' + 25 * b"a":
        assert constraint.allowed()[byte]
        constraint.advance(byte)
    assert not constraint.allowed()[256:BOS].any()
    assert_contents_validate(schema, walks=3)


@needs_real_tokenizer
def test_the_real_vocabulary_allows_calls_as_moonshot_tokenizes_them():
    case = next(case for case in CASES["parse"] if case["name"] == "call_with_all_types")
    kinds = {"cmd": "string", "n": "number", "on": "boolean", "list": "array", 'k"&': "string"}
    schema = {"properties": {k: {"type": kind} for k, kind in kinds.items()}}
    schema["properties"] |= {"nil": {}, "obj": {}, "digits": {}}
    constraint = constrain(real=True, tools=[tool("shell", schema, strict=True)])
    for token in case["token_ids"][:-1]:
        assert constraint.allowed()[token]
        constraint.advance(token)
    assert constraint.allowed().nonzero()[0].tolist() == [163585, 163586]

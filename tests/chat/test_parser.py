import json
import random

import pytest

from kimi_k3_vl.chat.events import CallArguments
from kimi_k3_vl.chat.openai_format import assemble, delta, parse_conversation
from kimi_k3_vl.chat.parser import ReplyParser
from kimi_k3_vl.chat.prompt import encode
from tests.chat.support import (
    ANSWER,
    CLOSE,
    FINISH,
    OPEN,
    SEP,
    argument,
    call,
    calls,
    each_case,
    needs_real_tokenizer,
    real_tokenizer,
    small_tokenizer,
    tag,
    user,
)


def stream(ids, channel="think", stop=(), step=1, tokenizer=None):
    """The parser, and the events of each step."""
    parser = ReplyParser(tokenizer or small_tokenizer(), channel, stop)
    steps = [ids[start : start + step] for start in range(0, len(ids), step)]
    events = [[event for token in tokens for event in parser.push(token)] for tokens in steps]
    return parser, [*events, parser.finish()]


def as_a_client_sees(steps):
    """Adds up deltas the way that OpenAI's clients do, without the parser's own `assemble`."""
    seen = {"reasoning_content": "", "content": "", "tool_calls": []}
    for chunk in (delta(event) for step in steps for event in step):
        for field in chunk.keys() - {"tool_calls"}:
            seen[field] += chunk[field]
        for piece in chunk.get("tool_calls", ()):
            if piece["index"] == len(seen["tool_calls"]):
                seen["tool_calls"].append({"name": "", "arguments": ""})
            for field, text in piece["function"].items():
                seen["tool_calls"][piece["index"]][field] += text
    return seen


def read(text, channel="think", stop=()):
    return as_a_client_sees(stream(small_tokenizer().encode(text), channel, stop)[1])


def arguments_of(text):
    return [call["arguments"] for call in read(text, "response")["tool_calls"]]


@needs_real_tokenizer
@each_case("parse")
def test_a_reply_parses_as_the_oracle_says_at_every_step_size(case):
    channel = "think" if case["thinking"] else "response"
    for step in range(1, len(case["token_ids"]) + 1):
        parser, steps = stream(case["token_ids"], channel, (), step, real_tokenizer())
        reason = parser.finish_reason(case["ended_by"] == "max_tokens")
        assert as_a_client_sees(steps) | {"finish_reason": reason} == case["expected"]


def test_a_reply_cut_off_while_thinking_is_all_reasoning():
    parser, steps = stream(list(b"Let me"))
    assert as_a_client_sees(steps) == {
        "reasoning_content": "Let me",
        "content": "",
        "tool_calls": [],
    }
    assert (parser.finish_reason(hit_limit=True), parser.reasoning_tokens) == ("length", 6)


def test_a_reply_cut_at_any_token_is_a_prefix_of_the_whole_with_no_part_of_a_tag():
    first = call("f", argument("A", "string", 'X"Y'), argument("B", "array", "[1, 2]"))
    ids = small_tokenizer().encode("HM" + ANSWER + "OK" + calls(first, call("g")))
    whole = ["HM", "OK", "f", '{"A": "X\\"Y", "B": [1, 2]}', "g", "{}"]
    for end in range(len(ids) + 1):
        for step in range(1, 9):
            seen = as_a_client_sees(stream(ids[:end], step=step)[1])
            texts = [seen["reasoning_content"], seen["content"]]
            texts += [text for call in seen["tool_calls"] for text in call.values()]
            assert all(full.startswith(text) for full, text in zip(whole, texts, strict=False))
    assert texts == whole


def test_a_long_string_argument_streams_as_it_is_generated_after_one_whole_name():
    parser, encode_text = ReplyParser(small_tokenizer(), "response"), small_tokenizer().encode
    opening = tag('call tool="write_file" index="7"') + tag('argument key="text" type="string"')
    first, _ = (delta(event) for token in encode_text(opening) for event in parser.push(token))
    (first,) = first["tool_calls"]
    assert first.pop("id").startswith("call_")
    function = {"name": "write_file", "arguments": ""}
    assert first == {"index": 0, "type": "function", "function": function}
    for _ in range(1000):
        assert parser.push(10) == [CallArguments(0, "\\n", "text", "\n")]


def test_every_call_gets_a_fresh_id():
    ids = small_tokenizer().encode(calls(call("f"), call("f")))
    messages = [assemble(d for step in stream(ids)[1] for d in step) for _ in range(2)]
    assert len({call["id"] for message in messages for call in message["tool_calls"]}) == 4


OPEN_CALL = tag('call tool="f"')
OPEN_STRING = tag('argument key="a" type="string"')


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (tag("call") + argument("a", "string", "x") + tag("/call"), []),
        ('<|open|>call tool="g"' + call("f"), ["{}"]),
        (call("f", "stray", argument("a", "number", "NaN"), "text"), ['{"a": "NaN"}']),
        (call("f", argument("a", "object", "")), ['{"a": ""}']),
        (call("f", tag('argument type="string"') + "x" + tag("/argument")), ["{}"]),
        (call("f", tag('argument type="null"  key="a&amp;quot;"') + "null"), ['{"a&quot;": null}']),
        (OPEN_CALL + OPEN_STRING + "x" + call("g"), ['{"a": "x"}', "{}"]),
        (OPEN_CALL + OPEN_STRING + "x[PAD]<|sep|>y[EOS]z", ['{"a": "xy"}']),
        (OPEN_CALL + argument("a", "number", "1"), ['{"a": 1']),
        (tag("/message") + call("f"), []),
    ],
)
def test_a_malformed_call_is_read_as_far_as_it_makes_sense(text, arguments):
    assert arguments_of(text) == arguments


def test_text_between_elements_is_dropped():
    seen = read("a" + tag("/think") + "x" + tag("response") + "b" + tag("/response") + "y")
    assert (seen["reasoning_content"], seen["content"]) == ("a", "b")


def test_stop_strings_cut_the_content_and_never_the_reasoning():
    text = "one STOP two" + ANSWER + "ST three STOP four" + calls(call("f"))
    parser, steps = stream(small_tokenizer().encode(text), stop=["STOP"])
    seen = {"reasoning_content": "one STOP two", "content": "ST three ", "tool_calls": []}
    assert as_a_client_sees(steps) == seen
    assert parser.finish_reason(hit_limit=True) == "stop"


@pytest.mark.parametrize("ending", ["", FINISH, calls(call("f", argument("a", "string", "STOP")))])
def test_the_unfinished_start_of_a_stop_string_is_content(ending):
    assert read("a ST" + ending, "response", stop=["STOP"])["content"] == "a ST"


def random_ids(rng):
    tags = ["think", "response", "tools", 'call tool="f"', "call", "json", "message", "odd"]
    tags += [f'argument key="k" type="{kind}"' for kind in ("string", "number", "array")]
    texts = ["é🌊", '"', "1", "[1]", "ab", "a", *map(tag, tags), *[tag('call tool="g"')] * 2]
    texts += [tag(f"/{name}") for name in ("think", "response", "call", "argument", "json")]
    ids = [t for text in rng.choices(texts, k=16) for t in small_tokenizer().encode(text)]
    for _ in range(rng.randrange(4)):
        ids[rng.randrange(len(ids))] = rng.choice([OPEN, CLOSE, SEP, rng.randrange(520)])
    return ids[: rng.randrange(len(ids) + 1)]


def test_any_tokens_parse_alike_streamed_and_whole():
    rng, num_calls = random.Random(0), 0
    for _ in range(1500):
        ids, channel, stop = random_ids(rng), rng.choice(["think", "response"]), ["aab"]
        streamed = as_a_client_sees(stream(ids, channel, stop, step=rng.randint(1, 8))[1])
        message = assemble(d for step in stream(ids, channel, stop, step=999)[1] for d in step)
        assert streamed == {
            "reasoning_content": message.get("reasoning_content", ""),
            "content": message["content"],
            "tool_calls": [call["function"] for call in message.get("tool_calls", ())],
        }
        assert "<|" not in json.dumps(message) and "aab" not in message["content"]
        num_calls += len(streamed["tool_calls"])
    assert num_calls > 500


def test_a_reply_sent_back_as_history_renders_to_what_was_generated():
    values = [("string", 'a "b"\n\\ é'), ("number", "1e2"), ("object", '{"x":[1, 2]}')]
    elements = [argument(f"k&amp;{n}", kind, body) for n, (kind, body) in enumerate(values)]
    text = " Hm. " + ANSWER + "Calling.\n" + calls(call("f", *elements))
    tokenizer = small_tokenizer()
    message = assemble(d for step in stream(tokenizer.encode(text))[1] for d in step)
    before, after = (
        tokenizer.decode(encode(parse_conversation({"messages": messages}), tokenizer, None))
        for messages in ([user()], [user(), message, user()])
    )
    assert after.startswith(before + text)

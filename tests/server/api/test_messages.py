"""`POST /v1/messages` on a real server, mostly through the anthropic package."""

import json

import pytest

from tests.chat.grammar.schemas import closed
from tests.chat.support import FINISH, argument, call, calls, user
from tests.server.api.turns import ANSWERING, ARGUMENTS, CALLING, IMAGE_BLOCK, SCHEMA, whole_pages
from tests.server.chatting import URL as CHAT
from tests.server.support import named_events

anthropic = pytest.importorskip("anthropic")

URL = "/v1/messages"
TOOL = {"name": "f", "input_schema": SCHEMA}
BRIEF = {"messages": [user()], "thinking": {"type": "disabled"}}


@pytest.fixture(scope="module")
def client(reusing):
    with anthropic.Anthropic(
        base_url=str(reusing.http.base_url),
        api_key="unused",
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    ) as client:
        yield client


@pytest.fixture
def create(reusing, client):
    def create(script, streamed=False, **body):
        reusing.script, body = script, {"model": "k3", "max_tokens": 200, **body}
        if not streamed:
            return client.messages.create(**body)
        with client.messages.stream(**body) as stream:
            return stream.get_final_message()

    return create


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_round_trip_with_reasoning_and_an_image_reuses_its_first_turn(
    create, client, streamed
):
    messages = [user([IMAGE_BLOCK, text("What?")])]
    fields = {"tools": [TOOL], "system": f"Messages: {streamed}"}
    first = create(CALLING, streamed, messages=messages, **fields)
    thought, words, made = first.content
    assert (thought.thinking, words.text, first.stop_reason) == ("Hm.", "On it.", "tool_use")
    assert (made.name, made.input) == ("f", ARGUMENTS)
    assert thought.signature and made.id.replace("_", "").isalnum()

    result = {"type": "tool_result", "tool_use_id": made.id, "content": [IMAGE_BLOCK]}
    messages += [{"role": "assistant", "content": first.content}, user([result])]
    second = create(ANSWERING, streamed, messages=messages, **fields)
    assert (second.content[-1].text, second.stop_reason) == ("Red.", "end_turn")
    before, usage = first.usage, second.usage
    total = before.input_tokens + before.cache_read_input_tokens + before.output_tokens
    assert usage.cache_read_input_tokens == whole_pages(total)
    counted = client.messages.count_tokens(model="k3", messages=messages, **fields)
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_a_stream_opens_fills_and_closes_each_block_in_turn(reusing):
    reusing.script = CALLING
    body = {"messages": [user()], "max_tokens": 200, "stream": True}
    seen = named_events(reusing.http.post(URL, json=body))
    steps = [(e.get("index"), e.get("delta", {}).get("type", e["type"])) for e in seen]
    blocks = [["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]
    assert list(dict.fromkeys(steps)) == [
        (None, "message_start"),
        *(
            (index, name)
            for index, deltas in enumerate(blocks)
            for name in ("content_block_start", *deltas, "content_block_stop")
        ),
        (None, "message_delta"),
        (None, "message_stop"),
    ]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_stop_sequence_and_the_limit_are_reported(create, streamed):
    stopped = create("AXYB", streamed, **BRIEF, stop_sequences=["XY"])
    assert (stopped.content[0].text, stopped.stop_sequence) == ("A", "XY")
    cut = create("ABCD", streamed, messages=[user()], max_tokens=3)
    assert [block.thinking for block in cut.content] == ["ABC"]
    assert (stopped.stop_reason, cut.stop_reason) == ("stop_sequence", "max_tokens")


def test_a_call_that_is_cut_off_has_the_arguments_that_it_completed(create, reusing):
    script = calls(call("f", argument("a", "number", "1"), argument("b", "string", "XYZ")))
    length = len(reusing.engine.tokenizer.encode(script.partition("Y")[0]))
    reply = create(script, **BRIEF, max_tokens=length)
    assert (reply.content[0].input, reply.stop_reason) == ({"a": 1}, "max_tokens")


def test_a_final_assistant_message_is_continued(create, reusing):
    reply = create(" END" + FINISH, messages=[user(), {"role": "assistant", "content": "The"}])
    assert [block.text for block in reply.content] == [" END"]
    assert "<|sep|>The END<|close|>" in reusing.engine.tokenizer.decode(reusing.last.tokens)


def test_a_thinking_budget_ends_the_reasoning(create):
    thinking = {"type": "enabled", "budget_tokens": 2}
    reply = create("ABCDEFGH", messages=[user()], thinking=thinking, max_tokens=8)
    assert reply.content[0].thinking == "AB"


def test_a_format_and_a_tool_choice_are_enforced(create):
    form = {"type": "json_schema", "schema": closed({"a": {"const": 1}})}
    reply = create("no", **BRIEF, output_config={"format": form})
    assert json.loads(reply.content[0].text) == {"a": 1}
    tools = [TOOL, {"name": "g", "input_schema": closed({}), "strict": True}]
    choice = {"type": "tool", "name": "g", "disable_parallel_tool_use": True}
    reply = create(calls(call("f")), **BRIEF, tools=tools, tool_choice=choice)
    assert [block.name for block in reply.content if block.type == "tool_use"] == ["g"]


def test_what_claude_code_sends_becomes_the_plain_conversation(reusing):
    marked = text("Be brief.") | {"cache_control": {"type": "ephemeral"}}
    uses = [{"type": "tool_use", "id": n, "name": "f", "input": {"q": n}} for n in "ab"]
    thoughts = [
        {"type": "redacted_thinking", "data": "AAAA"},
        {"type": "thinking", "thinking": "Hm.", "signature": "anything"},
    ]
    found = [text("r"), {"type": "tool_reference", "tool_name": "ole"}]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": found},
        {"type": "tool_result", "tool_use_id": "a", "content": "A", "is_error": True},
    ]
    got = reusing.prompt_ids(
        URL + "?beta=true",
        system=[text("x-anthropic-billing-header: cch=1f3a;"), marked],
        messages=[
            user(),
            {"role": "assistant", "content": [*thoughts, *uses]},
            user([*results, text("Go on.")]),
            {"role": "system", "content": "Later."},
        ],
        tools=[{"type": "web_search_20250305", "name": "web_search"}],
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "medium"},
        metadata={"user_id": "u"},
    )
    made = [{"id": n, "function": {"name": "f", "arguments": {"q": n}}} for n in "ab"]
    assert got == reusing.prompt_ids(
        CHAT,
        messages=[
            {"role": "system", "content": "Be brief."},
            user(),
            {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": made},
            {"role": "tool", "tool_call_id": "a", "content": "A"},
            {"role": "tool", "tool_call_id": "b", "content": [text("r"), text("ole")]},
            user("Go on."),
            {"role": "system", "content": "Later."},
        ],
        reasoning_effort="high",
    )


def test_a_document_of_plain_text_is_text_and_a_pdf_is_refused(reusing):
    def holding(**source):
        return {"messages": [user([{"type": "document", "source": source}])]}

    plain = holding(type="text", media_type="text/plain", data="Hi")
    assert reusing.prompt_ids(URL, **plain) == reusing.prompt_ids(URL, messages=[user("Hi")])
    pdf = holding(type="base64", media_type="application/pdf", data="AAAA")
    response = reusing.http.post(URL, json=pdf | {"max_tokens": 1})
    assert response.status_code == 400 and "content[0].source" in response.text


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens is missing"),
        ({"messages": []}, 400, "invalid_request_error", "messages"),
        (
            {"messages": [user([{"type": "video"}])]},
            400,
            "invalid_request_error",
            "content[0].type",
        ),
        ({"stop_sequences": [1]}, 400, "invalid_request_error", "stop_sequences[0]"),
        ({"mcp_servers": [{}]}, 400, "invalid_request_error", "would change the reply"),
        ({"container": "c"}, 400, "invalid_request_error", "would change the reply"),
        ({"model": "claude"}, 404, "not_found_error", "this server has 'k3'"),
    ],
)
def test_a_refusal_is_in_anthropics_form(create, fields, status, kind, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        create("", messages=[user()], extra_body=fields)
    error, body = caught.value, caught.value.body
    assert (error.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"] and error.request_id

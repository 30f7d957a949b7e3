"""`POST /v1/responses` on a real server, mostly through the openai package."""

import json

import pytest

from tests.chat.grammar.schemas import closed
from tests.chat.support import ANSWER, FINISH, argument, call, calls, tag, tool, user
from tests.server.api.turns import ANSWERING, ARGUMENTS, CALLING, IMAGE_URL, SCHEMA, whole_pages
from tests.server.chatting import URL as CHAT
from tests.server.chatting import openai
from tests.server.support import named_events

URL = "/v1/responses"
FUNCTION = {"type": "function", "name": "f", "parameters": SCHEMA}
BRIEF = {"input": "Hi", "reasoning": {"effort": "none"}}


def create(chat, script, streamed=False, **body):
    chat.script, responses = script, chat.openai.responses
    if not streamed:
        return responses.create(model="k3", **body)
    with responses.stream(model="k3", **body) as stream:
        return list(stream)[-1].response


def events(chat, script, **body):
    chat.script = script
    return named_events(chat.http.post(URL, json={"stream": True, **body}))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_round_trip_with_reasoning_and_an_image_reuses_its_first_turn(reusing, streamed):
    image = {"type": "input_image", "image_url": IMAGE_URL}
    items = [user([image, {"type": "input_text", "text": "What?"}])]
    fields = {"tools": [FUNCTION], "instructions": f"Stream: {streamed}"}
    first = create(reusing, CALLING, streamed, input=items, **fields)
    thought, message, made = first.output
    assert (thought.summary[0].text, message.content[0].text) == ("Hm.", "On it.")
    assert (made.name, json.loads(made.arguments), first.status) == ("f", ARGUMENTS, "completed")
    assert first.usage.output_tokens_details.reasoning_tokens == 3

    result = {"type": "function_call_output", "call_id": made.call_id, "output": [image]}
    items += [*(item.model_dump(exclude_none=True) for item in first.output), result]
    second = create(reusing, ANSWERING, streamed, input=items, **fields)
    assert (second.output_text, second.store) == ("Red.", False)
    assert second.usage.input_tokens_details.cached_tokens == whole_pages(first.usage.total_tokens)


def test_a_stream_has_moonshots_events_in_order_and_each_fits_openais_type(reusing):
    pydantic = pytest.importorskip("pydantic")
    seen = events(reusing, "A" + ANSWER + "B" + calls(call("f")), input="Hi", tools=[FUNCTION])
    expected = """
        created in_progress
        output_item.added reasoning_summary_part.added reasoning_summary_text.delta
        reasoning_summary_text.done reasoning_summary_part.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done content_part.done
        output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done
        output_item.done completed
    """
    assert [event["type"] for event in seen] == [f"response.{name}" for name in expected.split()]
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    done = [event["item"] for event in seen if event["type"] == "response.output_item.done"]
    assert done == seen[-1]["response"]["output"]
    types = vars(openai.types.responses)
    for event in seen:
        words = event["type"].replace("output_text", "text").replace(".", "_").split("_")
        model = types["".join(map(str.title, words)) + "Event"]
        pydantic.TypeAdapter(model).validate_python(event)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_cut_off_while_thinking_is_incomplete(reusing, streamed):
    reply = create(reusing, "ABCD", streamed, input="Hi", max_output_tokens=3)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.summary[0].text, item.status) for item in reply.output] == [("ABC", "incomplete")]


@pytest.mark.parametrize(
    "element",
    [argument("input", "string", 'a\n"b"'), tag("json") + r'{"input": "a\n\"b\""}' + tag("/json")],
    ids=["element", "json"],
)
def test_a_custom_tool_in_a_namespace_gets_free_text_under_its_own_name(reusing, element):
    form = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    space = {"type": "namespace", "name": "fs", "description": ""}
    space["tools"] = [{"type": "custom", "name": "patch", "format": form}]
    tools = [space, {"type": "web_search"}]
    seen = events(reusing, calls(call("fs__patch", element)), **BRIEF, tools=tools)
    (item,) = seen[-1]["response"]["output"]
    assert (item["type"], item["namespace"], item["name"]) == ("custom_tool_call", "fs", "patch")
    pieces = [e["delta"] for e in seen if e["type"] == "response.custom_tool_call_input.delta"]
    assert item["input"] == "".join(pieces) == 'a\n"b"'

    result = {"type": "custom_tool_call_output", "call_id": item["call_id"], "output": "ok"}
    ids = reusing.prompt_ids(URL, input=[user(), item, result], tools=tools)
    prompt = reusing.engine.tokenizer.decode(ids)
    assert call("fs__patch", argument("input", "string", 'a\n"b"')) in prompt
    assert "start: /.+/" in prompt and "web_search" not in prompt


def test_reasoning_comes_back_from_content_summary_or_the_opaque_form(reusing):
    thought = create(reusing, "Hé" + ANSWER + FINISH, input="Hi", store=False).output[0]
    text = [{"type": "summary_text", "text": "Hé"}]
    turn = {"role": "assistant", "content": "A"}
    want = reusing.prompt_ids(CHAT, messages=[user(), turn | {"reasoning_content": "Hé"}, user()])
    for form in (
        {"summary": text},
        {"summary": [{"type": "summary_text", "text": "no"}], "content": text},
        {"summary": [], "encrypted_content": thought.encrypted_content},
    ):
        items = [user(), {"type": "reasoning", **form}, turn, user()]
        assert reusing.prompt_ids(URL, input=items) == want


def test_absent_reasoning_and_searches_are_skipped_and_tools_can_be_added_midway(reusing):
    skipped = [{"type": "item_reference", "id": "rs_1"}, {"type": "web_search_call", "id": "ws_1"}]
    more = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}
    messages = [user(), {"role": "system", "tools": [tool("f", SCHEMA)]}]
    want = reusing.prompt_ids(CHAT, messages=messages)
    assert reusing.prompt_ids(URL, input=[user(), *skipped, more]) == want


def test_a_text_format_is_enforced(reusing):
    form = {"type": "json_schema", "name": "r", "schema": closed({"a": {"const": 1}})}
    assert json.loads(create(reusing, "no", **BRIEF, text={"format": form}).output_text) == {"a": 1}


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "g"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "g"}]},
    ],
)
def test_a_tool_choice_is_enforced(reusing, choice):
    tools = [FUNCTION, {"type": "function", "name": "g", "parameters": closed({}), "strict": True}]
    fields = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    reply = create(reusing, calls(call("f")), **BRIEF, **fields)
    assert [item.name for item in reply.output if item.type == "function_call"] == ["g"]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"background": True}, "background", "send stream: true"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "store: false"),
        ({"input": None}, "input", "missing"),
        ({"input": []}, "input", "at least one"),
        ({"input": [user([{"type": "input_file"}])]}, "input[0].content[0].type", "input_image"),
        ({"tools": [{"type": "file_search"}]}, "tools[0].type", "function"),
        ({"tools": [FUNCTION, FUNCTION]}, "tools[1].name", "already declared"),
        ({"max_output_tokens": -1}, "max_output_tokens", "greater"),
        ({"truncation": "auto"}, "truncation", "would change the reply"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ],
)
def test_a_refusal_names_the_field_and_says_what_to_send(reusing, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        create(reusing, "", input="Hi", extra_body=fields)
    assert caught.value.param == param

import copy
import functools
import random

import pytest

from kimi_k3_vl.chat.conversation import MAX_TOOLS
from kimi_k3_vl.chat.openai_format import parse_conversation
from kimi_k3_vl.chat.prompt import encode
from kimi_k3_vl.chat.validation import MAX_DEPTH, MAX_VALUES
from kimi_k3_vl.errors import RequestError
from tests.chat.support import CASES, json_schema, small_tokenizer, tool, user


def parse(*messages, **fields):
    return parse_conversation({"messages": list(messages) or [user()], **fields})


def declaring(*tools, **fields):
    return {"role": "system", "tools": list(tools), **fields}


def allowing(*names, mode="auto"):
    return {
        "type": "allowed_tools",
        "allowed_tools": {"mode": mode, "tools": list(map(tool, names))},
    }


def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth - 1), {})


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "max"),
        ({"thinking": {}}, "max"),
        ({"thinking": {"effort": "low"}, "reasoning_effort": "high"}, "low"),
        ({"thinking": {"keep": "all"}, "reasoning_effort": "high"}, "high"),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "none"}, "max"),
        ({"thinking": {"type": "disabled", "effort": "medium"}}, None),
        ({"thinking": {"type": "disabled"}, "chat_template_kwargs": {"thinking": True}}, "max"),
        (
            {"thinking": {"effort": "low"}, "chat_template_kwargs": {"thinking_effort": "max"}},
            "max",
        ),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}, None),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "xhigh"}, "max"),
        ({"reasoning": {"effort": "ultra"}}, "max"),
        ({"enable_thinking": False}, None),
        ({"thinking": False, "reasoning_effort": "low"}, None),
        ({"thinking": {"type": "adaptive"}, "thinking_effort": "high"}, "high"),
        ({"reasoning": {"effort": "medium"}}, "high"),
        ({"reasoning": {"enabled": False}}, None),
        ({"chat_template_kwargs": {"reasoning_effort": "low"}, "reasoning_effort": "max"}, "low"),
    ],
)
def test_thinking_and_effort_each_come_from_the_first_source_that_says(fields, effort):
    assert parse(**fields).effort == effort


def test_dynamic_tools_are_callable_from_any_position_and_beside_the_requests():
    messages = declaring(tool("a"), tool("b")), user(), declaring(tool("_" * 256), content="")
    chat = parse(*messages, tools=[tool("c-1")], tool_choice="required")
    assert [tool.name for tool in chat.callable_tools] == ["c-1", "a", "b", "_" * 256]


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_auto_and_none_need_no_tools(choice):
    assert parse(tool_choice=choice).tool_choice == choice


ASSISTANT = {"role": "assistant", "content": "x"}
CALLS = [{"id": "a", "function": {"name": "f"}}]
BAD_MESSAGES = [
    ("Hi", ""),
    ({"content": "Hi"}, ".role"),
    ({"role": "function", "content": "Hi"}, ".role"),
    (user(7), ".content"),
    (user(["Hi"]), ".content[0]"),
    (user([{"type": "text"}]), ".content[0].text"),
    (user([{"type": "video_url"}]), ".content[0].type"),
    (user([{"type": "image", "image": "/etc/hostname"}]), ".content[0].type"),
    (user([{"type": "image_url", "image_url": {}}]), ".content[0].image_url.url"),
    ({**user(), "tools": [tool()]}, ".tools"),
    ({**ASSISTANT, "tools": [tool()]}, ".tools"),
    ({**user(), "tool_calls": CALLS}, ".tool_calls"),
    ({**ASSISTANT, "tool_calls": [{"id": "a"}]}, ".tool_calls[0].function"),
    (user([{"type": "thinking", "thinking": "x"}]), ".content"),
    (declaring(tool(), content="x"), ".content"),
    ({"role": "system", "tools": tool()}, ".tools"),
    (declaring("f"), ".tools[0]"),
    (declaring({"function": {"name": "f"}}), ".tools[0].type"),
    (declaring({**tool(), "type": "retrieval"}), ".tools[0].type"),
    (declaring({"type": "function"}), ".tools[0].function"),
    (declaring({"type": "function", "function": {}}), ".tools[0].function.name"),
    *((declaring(tool(n)), ".tools[0].function.name") for n in ("1a", "a@", "", "a" * 257, "a\n")),
    (declaring(tool(), tool()), ".tools[1].function.name"),
    ({"role": "tool", "name": "f", "content": "x"}, ".tool_call_id"),
    ({"role": "tool", "tool_call_id": "unknown", "content": "x"}, ".tool_call_id"),
    ({**user(), "partial": True}, ".partial"),
    ({**ASSISTANT, "partial": True, "tool_calls": CALLS}, ".partial"),
]
ALLOWED = "tool_choice.allowed_tools.tools"
WRAPPER = "response_format.json_schema"
BAD_FIELDS = [
    *(({"messages": [message]}, f"messages[0]{path}") for message, path in BAD_MESSAGES),
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": [user()] * (MAX_VALUES + 1)}, "messages"),
    ({"messages": [{**ASSISTANT, "partial": True}, user()]}, "messages[0].partial"),
    ({"messages": [declaring(tool())], "tools": [tool()]}, "messages[0].tools[0].function.name"),
    ({"continue_final_message": True}, "continue_final_message"),
    ({"add_generation_prompt": False}, "add_generation_prompt"),
    ({"tools": [tool(f"f{n}") for n in range(MAX_TOOLS + 1)]}, "tools"),
    ({"tools": [tool(parameters=[])]}, "tools[0].function.parameters"),
    ({"tools": [tool(parameters=nested(MAX_DEPTH))]}, "tools[0]"),
    ({"tools": [tool(parameters={"maximum": float("inf")})]}, "tools[0]"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": "required", "tools": []}, "tool_choice"),
    ({"tool_choice": "any", "tools": [tool()]}, "tool_choice"),
    ({"tool_choice": tool("g"), "tools": [tool()]}, "tool_choice.function.name"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    ({"response_format": {"type": "json_schema"}}, WRAPPER),
    ({"response_format": json_schema({}, name=None)}, f"{WRAPPER}.name"),
    ({"response_format": json_schema(None)}, f"{WRAPPER}.schema"),
    ({"response_format": json_schema("object")}, f"{WRAPPER}.schema"),
    ({"response_format": json_schema({}, strict="true")}, f"{WRAPPER}.strict"),
    ({"response_format": json_schema(nested(MAX_DEPTH + 1))}, f"{WRAPPER}.schema"),
    ({"response_format": json_schema({"enum": [0] * MAX_VALUES})}, f"{WRAPPER}.schema"),
    ({"reasoning_effort": "extreme"}, "reasoning_effort"),
    ({"thinking": "on"}, "thinking"),
    ({"thinking": {"budget_tokens": -1}}, "thinking.budget_tokens"),
    ({"reasoning": {"exclude": True}}, "reasoning.exclude"),
    ({"tool_choice": allowing("g"), "tools": [tool()]}, f"{ALLOWED}[0].function.name"),
    ({"tool_choice": allowing(mode="required"), "tools": [tool()]}, "tool_choice"),
    ({"thinking": {"type": "on"}}, "thinking.type"),
    ({"thinking": {"effort": "medium"}}, "thinking.effort"),
    ({"chat_template_kwargs": {"thinking": "no"}}, "chat_template_kwargs.thinking"),
]


@pytest.mark.parametrize(("fields", "param"), BAD_FIELDS, ids=[path for _, path in BAD_FIELDS])
def test_a_refusal_names_the_field(fields, param):
    with pytest.raises(RequestError) as caught:
        parse(**fields)
    assert caught.value.param == param
    assert str(caught.value).startswith(param) and len(str(caught.value)) < 250


def places(node):
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from places(node[key])


def test_a_request_with_any_value_replaced_is_encoded_or_refused():
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        request = copy.deepcopy(rng.choice(CASES["render"])["request"])
        node, key = rng.choice(list(places(request)))
        node[key] = rng.choice([None, True, 1.5, "", "\ud800", [], [None], [[]], {}, {"type": []}])
        try:
            encode(parse_conversation(request), small_tokenizer(), lambda _: (1, 1))
        except RequestError as error:
            refused += 1
            assert error.param
    assert 300 < refused < 1400

"""The openai package against a server with random weights and the real vocabulary."""

import json

import pytest

from tests import oracle
from tests.chat.grammar.schemas import closed
from tests.chat.support import (
    ANSWER,
    CASES,
    FINISH,
    argument,
    call,
    calls,
    data_url,
    image_part,
    needs_real_tokenizer,
    real_tokenizer_folder,
    tool,
    user,
)
from tests.server.chatting import chatting, random_llm
from tests.server.test_real_clients import assert_right, send

jsonschema = pytest.importorskip("jsonschema")

pytestmark = needs_real_tokenizer

TIDES = closed({"harbour": {"enum": ["Brest", "Cádiz"]}, "days": {"enum": [1, 2]}})


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k3")
    ids = {"eos_token_id": 163586, "media_placeholder_token_id": 163605}
    with (
        random_llm(folder, 163840, ids, tokenizer=real_tokenizer_folder()) as llm,
        chatting(llm.engine) as chat,
    ):
        yield chat


def test_every_conversation_gets_the_oracles_tokens_and_usage(chat):
    for case in CASES["render"]:
        assert (
            chat.http.post("/tokenize", json=case["request"]).json()["tokens"] == case["token_ids"]
        )
        body = {"reasoning_effort": None, "max_tokens": 1, "temperature": 0, **case["request"]}
        usage = chat.chunks(**body)[-1]["usage"]
        assert case["prompt_tokens"] in (None, usage["prompt_tokens"]), case["name"]


def test_an_agent_streams_a_call_about_an_image_and_answers_from_a_screenshot(chat):
    image = image_part(data_url((oracle.HERE / "tiny" / "image1.png").read_bytes()))
    messages, fields = [user([image])], {"tools": [tool("tides", TIDES, strict=True)], "top_p": 1}
    elements = argument("days", "number", "2"), argument("harbour", "string", "Cádiz")
    script = "A chart 🌊" + ANSWER + calls(call("tides", *elements))
    first = chat.streamed(script, messages=messages, **fields)
    message, (made,) = first.choices[0].message, first.choices[0].message.tool_calls
    assert (message.reasoning_content, first.choices[0].finish_reason) == (
        "A chart 🌊",
        "tool_calls",
    )
    assert json.loads(made.function.arguments) == {"days": 2, "harbour": "Cádiz"}

    messages += [message, {"role": "tool", "tool_call_id": made.id, "content": [image]}]
    second = chat.streamed(ANSWER + "At six." + FINISH, messages=messages, **fields)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (
        "At six.",
        "stop",
    )
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_an_unsteered_model_is_forced_into_a_valid_call(chat):
    (choice,) = chat.streamed(
        "<|open|>tools<|sep|>",
        tools=[tool("tides", TIDES, strict=True)],
        tool_choice="required",
        parallel_tool_calls=False,
        top_p=1,
        seed=0,
    ).choices
    assert choice.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), TIDES)


def test_a_pattern_with_a_length_limit_is_served(chat):
    chat.script = ""
    assert_right("pattern_with_max_length", send(chat.http, "pattern_with_max_length"))

"""What holds alike in Chat Completions, Responses and Messages."""

import json
import logging
import re

import pytest

from kimi_k3_vl.server import service
from tests.chat.grammar.schemas import closed
from tests.chat.support import (
    BOS,
    IMAGE,
    call,
    calls,
    image_part,
    json_schema,
    tool,
    user,
)
from tests.server.api.turns import (
    ANSWERING,
    ARGUMENTS,
    CALLING,
    IMAGE_BLOCK,
    IMAGE_URL,
    SCHEMA,
    whole_pages,
)
from tests.server.support import named_events

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
each_route = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])


def spellings(words):
    """One conversation in each API, with `words` in every place that holds a client's text."""
    arguments, text, form = {words: words}, {"type": "text", "text": words}, {"type": "object"}
    made = {"name": "f", "arguments": json.dumps(arguments)}
    turn = {"role": "assistant", "content": words}
    chat = [
        {"role": "system", "content": words},
        user([image_part(IMAGE_URL), text]),
        turn | {"reasoning_content": words, "tool_calls": [{"id": "c", "function": made}]},
        {"role": "tool", "tool_call_id": "c", "content": words},
    ]
    items = [
        user([{"type": "input_image", "image_url": IMAGE_URL}, text | {"type": "input_text"}]),
        {"type": "reasoning", "summary": [text | {"type": "summary_text"}]},
        turn,
        {"type": "function_call", "call_id": "c", **made},
        {"type": "function_call_output", "call_id": "c", "output": words},
    ]
    use = {"type": "tool_use", "id": "c", "name": "f", "input": arguments}
    blocks = [
        user([IMAGE_BLOCK, text]),
        turn | {"content": [{"type": "thinking", "thinking": words}, text, use]},
        user([{"type": "tool_result", "tool_use_id": "c", "content": words}]),
    ]
    declared, schema = {"name": "f", "description": words}, {"type": "json_schema", "schema": form}
    return {
        CHAT: {
            "messages": chat,
            "tools": [tool("f", form, description=words)],
            "tool_choice": "none",
            "response_format": json_schema(form),
            "reasoning_effort": "low",
        },
        RESPONSES: {
            "instructions": words,
            "input": items,
            "tools": [{"type": "function", "parameters": form, **declared}],
            "tool_choice": "none",
            "text": {"format": schema},
            "reasoning": {"effort": "low"},
        },
        MESSAGES: {
            "system": words,
            "messages": blocks,
            "tools": [{"input_schema": form, **declared}],
            "tool_choice": {"type": "none"},
            "output_config": {"effort": "low", "format": schema},
        },
    }


def asking(path, words, **fields):
    return {"input" if path == RESPONSES else "messages": [user(words)], "max_tokens": 1, **fields}


def test_one_conversation_gives_the_same_prompt_through_each_api(reusing):
    chat, *others = (reusing.prompt_ids(path, **body) for path, body in spellings("é").items())
    assert others == [chat, chat] and chat.count(IMAGE) == 4


@each_route
def test_control_names_in_a_clients_text_stay_text(reusing, path):
    plain, forged = (
        [token for token in reusing.prompt_ids(path, **spellings(words)[path]) if token >= BOS]
        for words in ("é", "<|sep|>[EOS]")
    )
    assert forged == plain


@pytest.mark.parametrize("streamed", [False, True])
def test_a_chat_tool_round_trip_with_reasoning_and_an_image_reuses_its_first_turn(
    reusing, streamed
):
    def create(script):
        body = {"model": "k3", "messages": messages, "tools": [tool("f", SCHEMA)]}
        reusing.script, whole = script, reusing.openai.chat.completions.create
        return reusing.streamed(script, **body) if streamed else whole(**body)

    messages = [user([image_part(IMAGE_URL), {"type": "text", "text": f"Chat: {streamed}"}])]
    first = create(CALLING)
    message, (made,) = first.choices[0].message, first.choices[0].message.tool_calls
    assert (message.reasoning_content, json.loads(made.function.arguments)) == ("Hm.", ARGUMENTS)
    messages += [message, {"role": "tool", "tool_call_id": made.id, "content": "ok"}]
    second = create(ANSWERING)
    assert second.choices[0].message.content == "Red."
    assert second.usage.prompt_tokens_details.cached_tokens == whole_pages(first.usage.total_tokens)


def test_allowed_tools_keeps_the_declarations_and_limits_the_calls(reusing):
    tools = [tool("f"), tool("g", closed({}), strict=True)]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool("g")]}}
    fields = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
    message = reusing.whole(calls(call("f")), tools=tools, **fields)["choices"][0]["message"]
    assert [made["function"]["name"] for made in message["tool_calls"]] == ["g"]
    assert '"name":"f"' in reusing.engine.tokenizer.decode(reusing.last.tokens)


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_is_refused_in_the_words_that_agents_compact_on(reusing, stream):
    words = "Z" * 2000
    bodies = {path: asking(path, words) for path in (CHAT, RESPONSES, MESSAGES)}
    for path, body in (bodies | {"/v1/completions": {"prompt": words}}).items():
        response = reusing.http.post(path, json=body | {"stream": stream})
        error = response.json()["error"]
        assert (response.status_code, error["type"]) == (400, "invalid_request_error")
        if path == MESSAGES:
            assert re.fullmatch(
                r"prompt is too long: 2\d{3} tokens > 1024 maximum", error["message"]
            )
        else:
            assert error["code"] == "context_length_exceeded"
            assert "maximum context length is 1024 tokens" in error["message"]
    counted = reusing.http.post(f"{MESSAGES}/count_tokens", json={"messages": [user(words)]})
    assert counted.json()["input_tokens"] > 2000


def test_a_prompt_that_is_a_little_too_long_is_told_its_exact_length(reusing):
    body = {"messages": [user("Z")] * 70, "max_tokens": 1}
    length = reusing.http.post("/tokenize", json=body).json()["count"]
    assert (
        f"too long: {length} tokens > 1024 maximum" in reusing.http.post(MESSAGES, json=body).text
    )


@each_route
def test_a_field_that_would_change_the_reply_is_refused(reusing, path):
    response = reusing.http.post(path, json=asking(path, "Hi", guided_regex="a+"))
    assert response.status_code == 400 and "guided_regex is not supported" in response.text
    assert reusing.http.post(path, json=asking(path, "Hi", use_beam_search=False)).is_success


def test_unknown_fields_are_ignored_and_a_bounded_number_are_logged_once(reusing, caplog):
    def logged(path, **fields):
        caplog.clear()
        assert reusing.http.post(path, json=asking(path, "Hi", **fields)).is_success
        return [r.args[0] for r in caplog.records if r.name == service.logger.name]

    caplog.set_level(logging.WARNING)
    assert logged(CHAT, novelty="secret", user="u") == ["novelty"]
    assert logged(RESPONSES, novelty=1) == logged(MESSAGES, novelty=1) == []
    assert 200 < len(logged(CHAT, **{f"k{n}": 1 for n in range(1000)})) < 256
    assert logged(CHAT, another=1) == []


@pytest.mark.parametrize(("path", "last"), [(RESPONSES, "response.failed"), (MESSAGES, "error")])
def test_a_failure_in_a_stream_is_that_apis_own_event(reusing, monkeypatch, path, last):
    monkeypatch.setattr("tests.server.chatting.Steering.mask", lambda *_: 1 / 0)
    event = named_events(reusing.http.post(path, json=asking(path, "Hi", stream=True)))[-1]
    assert event["type"] == last
    assert "constraint failed" in event.get("response", event)["error"]["message"]


def test_the_tokenizers_routes_give_lm_eval_what_it_asks_for(reusing):
    def post(path, **body):
        return reusing.http.post(path, json=body)

    assert reusing.http.get("/tokenizer_info").json()["eos_token"] == "[EOS]"
    tokens = post("/tokenize", prompt="é[EOS]", add_special_tokens=False).json()["tokens"]
    assert post("/detokenize", tokens=tokens).json() == {"prompt": "é[EOS]"}
    assert post("/detokenize", tokens=[512]).json()["error"]["param"] == "tokens"

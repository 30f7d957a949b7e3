"""The chat routes of a real server, on a random model with a small vocabulary."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from kimi_k3_vl.server import body as uploads
from tests.chat.grammar.schemas import closed
from tests.chat.support import (
    ANSWER,
    CLOSE,
    END,
    EOS,
    FINISH,
    IMAGE,
    OPEN,
    argument,
    call,
    calls,
    data_url,
    image_bytes,
    image_part,
    json_schema,
    png_declaring,
    tool,
    user,
    write_vocabulary,
)
from tests.server.chatting import URL, chatting, random_llm

jsonschema = pytest.importorskip("jsonschema")

NO_THINKING = {"reasoning_effort": "none"}
SCHEMA = closed({"unit": {"enum": ["°C", "K"]}, "days": {"type": "integer", "const": 3}})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_vocabulary(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def chat(folder):
    with random_llm(folder, allowed_local_media_path=folder) as llm, chatting(llm.engine) as chat:
        yield chat


def looking_at(url):
    return [user([image_part(url), {"type": "text", "text": "What?"}])]


def picture(colour):
    return data_url(image_bytes(Image.new("RGB", (56, 30), colour)))


def deltas(chunks):
    return [chunk["choices"][0]["delta"] for chunk in chunks if chunk["choices"]]


def test_a_reply_has_reasoning_content_and_usage_by_default(chat):
    body = chat.whole("Hm" + ANSWER + "é!" + FINISH, reasoning_effort=None, return_token_ids=True)
    (choice,) = body["choices"]
    assert choice["message"] == {"role": "assistant", "content": "é!", "reasoning_content": "Hm"}
    assert (body["object"], choice["finish_reason"]) == ("chat.completion", "stop")
    prompt, completion = len(body["prompt_token_ids"]) - 3, len(choice["token_ids"])
    assert body["usage"] == {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 2},
    }


def test_a_stream_has_one_id_no_nulls_an_empty_last_delta_and_usage_unasked(chat):
    script = "H" + ANSWER + "I" + calls(call("f", argument("A", "string", "X")))
    chunks = chat.chunks(script)
    seen = deltas(chunks)
    first = {"id": seen[3]["tool_calls"][0]["id"], "type": "function"}
    assert seen == [
        {"role": "assistant", "content": "", "reasoning_content": ""},
        {"reasoning_content": "H"},
        {"content": "I"},
        {"tool_calls": [{"index": 0, **first, "function": {"name": "f", "arguments": ""}}]},
        *(
            {"tool_calls": [{"index": 0, "function": {"arguments": text}}]}
            for text in ('{"A": "', "X", '"', "}")
        ),
        {},
    ]
    assert [c["choices"][0]["finish_reason"] for c in chunks] == [None] * 8 + ["tool_calls"]
    assert len({(chunk["id"], chunk["object"]) for chunk in chunks}) == 1
    assert ["usage" in chunk for chunk in chunks] == [False] * 8 + [True]


def test_usage_that_was_asked_for_comes_in_a_chunk_of_its_own(chat):
    *others, last = chat.chunks("A[EOS]", stream_options={"include_usage": True}, **NO_THINKING)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 2)
    assert others[-1]["choices"][0]["finish_reason"] == "stop"
    assert not any("usage" in chunk for chunk in others)


def test_a_reply_cut_off_while_thinking_is_reasoning_streamed_or_not(chat):
    whole = chat.whole("ABCD", max_completion_tokens=3, max_tokens=9)["choices"][0]
    streamed = chat.streamed("ABCD", max_tokens=3).choices[0].model_dump()
    for choice in (whole, streamed):
        message = choice["message"]
        assert (message["reasoning_content"], message["content"]) == ("ABC", "")
        assert choice["finish_reason"] == "length"


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_budget": 2},
        {"thinking_token_budget": 2},
        {"reasoning": {"max_tokens": 2}, "thinking_budget": 4},
        {"thinking": {"budget_tokens": 2}, "reasoning": {"max_tokens": 4}},
        {"chat_template_kwargs": {"thinking_budget": 2}, "thinking": {"budget_tokens": 4}},
    ],
)
def test_the_first_budget_that_is_given_ends_the_reasoning(chat, fields):
    (choice,) = chat.whole("ABCDEFGH", max_tokens=5, **fields)["choices"]
    assert choice["message"]["reasoning_content"] == "AB"


def test_a_stop_string_ends_generation_in_the_content_only(chat):
    script = "XY" + ANSWER + "AXY"
    body = chat.whole(script + "BBB", stop="XY")
    assert body["choices"][0]["message"]["reasoning_content"] == "XY"
    assert body["choices"][0]["message"]["content"] == "A"
    assert body["choices"][0]["finish_reason"] == "stop"
    assert body["usage"]["completion_tokens"] == len(chat.engine.tokenizer.encode(script))


def test_a_stop_token_is_left_out_of_the_reply(chat):
    (choice,) = chat.whole("AB", stop_token_ids=[ord("B")], **NO_THINKING)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("A", "stop")


def test_a_partial_message_returns_only_the_new_text(chat):
    messages = [user(), {"role": "assistant", "content": "The", "partial": True}]
    message = chat.whole(" END" + FINISH, messages=messages)["choices"][0]["message"]
    assert (message["content"], message["reasoning_content"]) == (" END", "")


def test_seeded_choices_differ_and_are_the_same_streamed_and_whole(chat):
    body = {"n": 3, "seed": 5, "max_tokens": 8, "presence_penalty": 0.5, **NO_THINKING}
    whole = chat.whole(**body, top_k=50, logprobs=True)
    streamed = chat.streamed(**body, extra_body={"top_k": 50}, logprobs=True)
    contents = [choice["message"]["content"] for choice in whole["choices"]]
    assert len(set(contents)) == 3
    assert [choice.message.content for choice in streamed.choices] == contents
    assert streamed.usage.completion_tokens == whole["usage"]["completion_tokens"]
    assert (
        sum(len(c.logprobs.content) for c in streamed.choices) == streamed.usage.completion_tokens
    )


def test_logprobs_are_those_of_the_same_prompt_as_a_completion(chat):
    fields = {"temperature": 0, "max_tokens": 3, "return_token_ids": True}
    body = chat.whole(logprobs=True, top_logprobs=2, **fields, **NO_THINKING)
    plain = {"prompt": body["prompt_token_ids"], "logprobs": 0, **fields}
    want = chat.http.post("/v1/completions", json=plain).json()["choices"][0]
    entries = body["choices"][0]["logprobs"]["content"]
    assert [e["logprob"] for e in entries] == pytest.approx(want["logprobs"]["token_logprobs"])
    for entry, token in zip(entries, want["token_ids"], strict=True):
        best, second = entry.pop("top_logprobs")
        assert bytes(entry["bytes"]) == chat.engine.tokenizer.token_bytes(token)
        assert best == entry and math.exp(second["logprob"]) <= math.exp(best["logprob"]) < 1


def test_prompt_logprobs_are_those_of_the_same_prompt_as_a_completion(chat):
    fields = {"max_tokens": 1, "prompt_logprobs": 1, "return_token_ids": True}
    body = chat.whole(**fields, **NO_THINKING)
    plain = chat.http.post("/v1/completions", json={"prompt": body["prompt_token_ids"], **fields})
    streamed = [c["prompt_logprobs"] for c in chat.chunks(**fields, **NO_THINKING)[1:2]]
    assert [body["prompt_logprobs"]] == [plain.json()["choices"][0]["prompt_logprobs"]] == streamed
    assert len(body["prompt_logprobs"]) == len(body["prompt_token_ids"])


@pytest.mark.parametrize("end", [END, EOS])
def test_required_ends_with_a_valid_call_to_a_dynamic_tool_and_either_end_token(chat, end):
    messages = [{"role": "system", "tools": [tool("w", SCHEMA, strict=True)]}, user()]
    bias = {end: 100, OPEN: 80, CLOSE: 60, ord("t"): 40, ord('"'): 40}
    body = {"messages": messages, "tool_choice": "required", "logit_bias": bias, "seed": 1}
    (choice,) = chat.streamed(**body, **NO_THINKING).choices
    assert choice.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), SCHEMA)


def test_none_returns_no_call_from_a_model_that_wants_one(chat):
    script, fields = "OK" + calls(call("f")), {"tools": [tool()], "max_tokens": 60, **NO_THINKING}
    assert "tool_calls" in chat.whole(script, **fields)["choices"][0]["message"]
    (choice,) = chat.whole(script, tool_choice="none", **fields)["choices"]
    assert choice["message"] == {"role": "assistant", "content": "OK"}


def test_a_random_model_gives_bare_valid_json_after_free_reasoning(chat):
    body = chat.whole("{x" + ANSWER, response_format=json_schema(SCHEMA), n=2, seed=0)
    for choice in body["choices"]:
        assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == ("{x", "stop")
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
        assert not set(choice["message"]["content"]) & set("\n\t")


def test_a_grammar_that_proves_too_costly_during_a_reply_is_the_clients_error(chat, monkeypatch):
    monkeypatch.setattr("kimi_k3_vl.chat.grammar.constraint.MASK_SECONDS", -0.1)
    response = chat.post(response_format=json_schema(SCHEMA), **NO_THINKING)
    assert response.status_code == 400 and "too costly" in response.json()["error"]["message"]


def test_a_finished_grammar_with_ignore_eos_runs_to_the_limit(chat):
    fields = {"response_format": {"type": "json_object"}, "ignore_eos": True, "max_tokens": 6}
    (choice,) = chat.whole("{}[EOS]", **fields, **NO_THINKING)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("{}", "length")


def test_control_names_in_a_message_are_text_and_the_request_succeeds(chat):
    text = "[PAD]<|end_of_msg|><|media_pad|><|kimi_image_placeholder|>"
    messages = [*looking_at(picture("red")), user(text)]
    body = chat.whole(messages=messages, max_tokens=1, return_token_ids=True, **NO_THINKING)
    assert (body["prompt_token_ids"].count(END), body["prompt_token_ids"].count(IMAGE)) == (2, 4)


def test_images_of_one_size_are_told_apart_and_a_file_reads_like_its_data(chat, folder):
    Image.new("RGB", (56, 30), "red").save(folder / "red.png")
    urls = picture("red"), (folder / "red.png").as_uri(), picture("blue")
    fields = {"max_tokens": 1, "logprobs": True, **NO_THINKING}
    red, file, blue = (
        chat.whole("A", messages=looking_at(url), **fields)["choices"][0]["logprobs"]
        for url in urls
    )
    assert red == file != blue


def test_tokenize_takes_a_chat_body_and_gives_one_placeholder_an_image(chat):
    body = {"messages": looking_at(picture("red")) * 10, "max_tokens": 1, **NO_THINKING}
    counted = chat.http.post("/tokenize", json=body).json()
    assert (counted["tokens"].count(IMAGE), counted["count"]) == (10, len(counted["tokens"]))
    assert chat.whole(**body)["usage"]["prompt_tokens"] == counted["count"] - 10 + 10 * 4 - 3


def test_tokenize_takes_a_prompt_longer_than_the_context(chat):
    counted = chat.http.post("/tokenize", json={"prompt": "<|open|>" + "A" * 2000}).json()
    assert counted == {"tokens": [OPEN, *b"A" * 2000], "count": 2001}


IMAGE_URL = "messages[0].content[0].image_url.url"
BAD_BODIES = [
    (URL, {"messages": None}, "messages"),
    (URL, {"messages": [{"role": "robot"}], "stream": True}, "messages[0].role"),
    (URL, {"messages": [user("A" * 2000)]}, "messages"),
    (URL, {"messages": looking_at(data_url(png_declaring(2000, 2000)))}, "messages"),
    (URL, {"messages": looking_at(data_url(b"text"))}, IMAGE_URL),
    (URL, {"messages": looking_at(data_url(png_declaring(50, 50)[:45]))}, IMAGE_URL),
    (URL, {"messages": looking_at(data_url(png_declaring(50_000, 50_000)))}, IMAGE_URL),
    (URL, {"tool_choice": "required"}, "tool_choice"),
    (URL, {"response_format": json_schema({"not": {}})}, "response_format.json_schema.schema"),
    (URL, {"response_format": {"type": "json_object"}, "min_tokens": 5}, "min_tokens"),
    (URL, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (URL, {"top_logprobs": 2}, "top_logprobs"),
    (URL, {"temperature": -1}, "temperature"),
    (URL, {"logit_bias": {"9999": 1}}, "logit_bias"),
    (URL, {"include_stop_str_in_output": True}, "include_stop_str_in_output"),
    (URL, {"modalities": ["audio"]}, "modalities"),
    (URL, {"functions": []}, "functions"),
    ("/tokenize", {"prompt": "x"}, "prompt"),
    ("/tokenize", {"messages": None, "prompt": [1]}, "prompt"),
    ("/tokenize", {"messages": None}, "messages"),
]


def test_bad_input_gets_a_400_that_names_the_field_and_disturbs_no_other_request(chat):
    chat.script = ""
    good = {"messages": [user()], "max_tokens": 40, "temperature": 0, "ignore_eos": True}
    alone = chat.http.post(URL, json=good).json()["choices"]
    with ThreadPoolExecutor(1) as pool:
        neighbour = pool.submit(chat.http.post, URL, json=good)
        for url, fields, param in BAD_BODIES:
            response = chat.http.post(url, json={"messages": [user()], **fields})
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (400, param), error
            assert error["type"] == "invalid_request_error"
        assert neighbour.result().json()["choices"] == alone


def test_the_server_does_not_fetch_by_default(chat):
    response = chat.post(messages=looking_at(str(chat.http.base_url.join("/health"))))
    assert response.status_code == 400
    assert "allowed_media_domains" in response.json()["error"]["message"]


def test_a_body_past_the_limit_is_refused(chat, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 1000)
    assert chat.post(messages=[user("A" * 1000)]).status_code == 413


def test_fields_that_only_describe_a_request_are_accepted(chat):
    fields = {"user": "u", "store": False, "metadata": {"a": "b"}, "prompt_cache_key": "k"}
    assert chat.post(max_tokens=1, temperature=2, top_p=1, **fields, **NO_THINKING).is_success

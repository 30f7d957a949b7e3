"""Bodies as real clients send them, against the demo model. Each is in `requests.json`."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

from kimi_k3_vl import LLM
from tests.server.support import serving

jsonschema = pytest.importorskip("jsonschema")

CASES = json.loads(Path(__file__).with_name("requests.json").read_text())
CASES = {case["name"]: case for case in CASES}
SUM = "12 + 30 = 42"


def message(reply):
    return reply["choices"][0]["message"]


def says(text):
    return lambda reply, body: text in message(reply)["content"]


def sums(thinking):
    def check(reply, body):
        said = message(reply)
        return said["content"] == SUM and bool(said.get("reasoning_content")) == thinking

    return check


def streams_the_sum(text, body):
    chunks = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    return "".join(delta.get("content", "") for delta in deltas) == SUM and chunks[-1]["usage"]


def valid_if_finished(reply, body):
    (choice,) = reply["choices"]
    if choice["finish_reason"] == "stop":
        schema = body["response_format"]["json_schema"]["schema"]
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)
    return choice["message"]["content"]


def scores_six(reply, body):
    first, *others = reply["choices"][0]["logprobs"]["token_logprobs"]
    return first is None and len(others) == 5 and max(others) <= 0


def overflows(reply, body):
    code, words = reply["error"]["code"], reply["error"]["message"]
    return code == "context_length_exceeded" and "maximum context length is 4096 tokens" in words


def asks_for_the_weather(reply, body):
    item = reply["output"][-1]
    return (item["name"], json.loads(item["arguments"])) == ("get_weather", {"city": "Oslo"})


RIGHT = {
    "field_prompt_cache_retention": sums(thinking=True),
    "field_verbosity": sums(thinking=True),
    "field_include_obfuscation": streams_the_sum,
    "field_min_p": sums(thinking=True),
    "top_level_enable_thinking": sums(thinking=False),
    "thinking_adaptive": sums(thinking=True),
    "thinking_part_in_content": says(SUM),
    "thinking_part_with_call": says("Oslo"),
    "exif_orientation_6": says("A red triangle."),
    "echo_logprobs_ids": scores_six,
    "zod_record_format": valid_if_finished,
    "pydantic_decimal": valid_if_finished,
    "overflow_chat_tool_result": overflows,
    "pattern_with_max_length": valid_if_finished,
    "int64_bounds": valid_if_finished,
    "schema_with_id": valid_if_finished,
    "only_itself": lambda reply, body: reply["error"]["param"].startswith("response_format"),
    "refusal_in_history": lambda reply, body: reply["usage"]["completion_tokens"],
    "agents_default": asks_for_the_weather,
    "vercel_default": asks_for_the_weather,
    "anthropic_messages": lambda reply, body: reply["content"][-1]["text"],
}


@pytest.fixture(scope="module")
def client():
    options = {"dtype": "float32", "modeling_v2": "off", "max_seq_len": 4096}
    cache = {"max_tokens": 8192}
    with (
        LLM("demo", **options, kv_cache_config=cache) as llm,
        serving(llm.engine, "demo") as client,
    ):
        yield client


@pytest.fixture(scope="module")
def responses(client):
    """The cases run as one batch, which takes a CPU little longer than one of them."""
    with ThreadPoolExecutor(len(CASES)) as pool:
        return dict(zip(CASES, pool.map(partial(send, client), CASES), strict=True))


def send(client, name):
    return client.post(CASES[name]["path"], json=CASES[name]["body"])


def assert_right(name, response):
    case, streamed = CASES[name], "event-stream" in response.headers["content-type"]
    assert response.status_code == case["status"], response.text
    reply = response.text if streamed else response.json()
    assert RIGHT[name](reply, case["body"]), (case["expect"], reply)


@pytest.mark.parametrize("name", CASES)
def test_a_request_gets_its_right_result(responses, name):
    assert_right(name, responses[name])


def test_a_refusal_part_is_read_as_that_turns_text(client):
    body = CASES["refusal_in_history"]["body"]
    plain = [m | {"content": "No."} if m["role"] == "assistant" else m for m in body["messages"]]
    want = client.post("/tokenize", json={"messages": plain}).json()["tokens"]
    assert client.post("/tokenize", json=body).json()["tokens"] == want

import base64
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kimi_k3_vl.server import body as uploads
from tests import oracle
from tests.runner.support import Script, assert_all_free, fp32_llm, prompt_ids
from tests.server.support import complete, serving, stream

SHORT, WANT = prompt_ids("tiny", "short"), oracle.expected("tiny")
GREEDY = WANT["short.greedy_ids"].tolist()
EOS, TOKENIZER_EOS = 482, 481
COLD = {"prompt_tokens_details": {"cached_tokens": 0}}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Its tokenizer has one token for each byte, whose id is that byte."""
    folder = tmp_path_factory.mktemp("tokenizer")
    lines = [f"{base64.b64encode(bytes([byte])).decode()} {byte}" for byte in range(256)]
    (folder / "tiktoken.model").write_text("\n".join(lines))
    names = {TOKENIZER_EOS: "[EOS]", EOS: "<|end_of_msg|>", 511: "[PAD]"}
    added = {token: {"content": name} for token, name in names.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    with fp32_llm(tokenizer=folder, stream_interval=2, max_seq_len=4096) as llm:
        yield llm.engine


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine) as client:
        yield client


@pytest.fixture
def say(engine, monkeypatch):
    """Makes the next requests generate the given bytes, then the end token."""

    def say(data, add=engine.add):
        def scripted(request):
            request.constraint = Script([*data, EOS])
            add(request)

        monkeypatch.setattr(engine, "add", scripted)

    return say


def test_the_server_is_healthy_and_lists_its_model(client):
    assert client.get("/health").status_code == 200
    (card,) = client.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == ("k3", 4096)
    assert client.get("/v1/models/k3").json() == card


def test_token_ids_continue_as_the_oracle_with_its_logprobs(client):
    body = complete(client, prompt=SHORT, max_tokens=4, return_token_ids=True, logprobs=2)
    (choice,) = body["choices"]
    assert (choice["prompt_token_ids"], choice["token_ids"]) == (SHORT, GREEDY[:4])
    assert (body["object"], choice["finish_reason"]) == ("text_completion", "length")
    assert body["usage"] == {
        "prompt_tokens": 12,
        "completion_tokens": 4,
        "total_tokens": 16,
        **COLD,
    }
    best = WANT["short.greedy_logits"][:4].log_softmax(-1).topk(2).values.tolist()
    assert choice["logprobs"]["token_logprobs"] == pytest.approx([b[0] for b in best], abs=1e-3)
    for top, want in zip(choice["logprobs"]["top_logprobs"], best, strict=True):
        assert list(top.values()) == pytest.approx(want, abs=1e-3)


def test_a_stream_sends_the_first_token_at_once_then_intervals_then_usage(client):
    options = {"return_token_ids": True, "stream_options": {"include_usage": True}}
    *chunks, last = stream(client, prompt=SHORT, max_tokens=6, **options)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [c["token_ids"] for c in choices] == [GREEDY[:1], GREEDY[1:3], GREEDY[3:5], GREEDY[5:6]]
    assert [c["finish_reason"] for c in choices] == [None, None, None, "length"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)
    assert {chunk["id"] for chunk in chunks} == {last["id"]}


def test_continuous_usage_puts_the_counts_so_far_in_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = stream(client, prompt=SHORT, max_tokens=6, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 3, 5, 6, 6]
    assert {chunk["usage"]["prompt_tokens"] for chunk in chunks} == {len(SHORT)}


@pytest.mark.parametrize("cut", ["top_k", "top_p", "min_p"])
def test_each_cut_leaves_just_the_oracles_three_likeliest_tokens(client, cut):
    odds, ids = WANT["short.greedy_logits"][0].softmax(0).sort(descending=True)
    value = {"top_k": 3, "top_p": odds[:3].sum() - odds[2] / 2, "min_p": odds[2:4].mean() / odds[0]}
    fields = {cut: value[cut] if cut == "top_k" else float(value[cut]), "temperature": 1, "seed": 0}
    body = complete(client, prompt=SHORT, n=64, max_tokens=1, return_token_ids=True, **fields)
    assert {choice["token_ids"][0] for choice in body["choices"]} == set(ids[:3].tolist())


def test_text_is_encoded_and_several_prompts_each_get_n_choices(client):
    body = complete(client, prompt=["hé", SHORT], n=2, max_tokens=1, return_token_ids=True)
    choices = body["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    assert [c["prompt_token_ids"] for c in choices] == [[104, 195, 169]] * 2 + [SHORT] * 2
    assert [choice["token_ids"] for choice in choices[2:]] == [GREEDY[:1]] * 2
    assert body["usage"] == {
        "prompt_tokens": 15,
        "completion_tokens": 4,
        "total_tokens": 19,
        **COLD,
    }


@pytest.mark.parametrize(
    ("data", "fields", "text", "tokens", "reasons"),
    [
        ("a月b".encode(), {}, "a月b", 6, ("stop", None)),
        ("a月".encode(), {"max_tokens": 3}, "a\ufffd", 3, ("length", None)),
        (b"a..!b", {"stop": ".!"}, "a.", 4, ("stop", ".!")),
        (b"a.!b", {"stop": [".!"], "include_stop_str_in_output": True}, "a.!", 3, ("stop", ".!")),
        (b"a.", {"stop": ".!"}, "a.", 3, ("stop", None)),
        (b".a.b", {"stop": ".", "min_tokens": 2}, ".a", 3, ("stop", ".")),
        (b"ab", {"stop_token_ids": [98], "echo": True}, "Q:a", 2, ("stop", 98)),
        (b"ab", {"max_tokens": 0, "echo": True}, "Q:", 0, ("length", None)),
        ([97, 511, TOKENIZER_EOS], {}, "a", 3, ("stop", None)),
        ([97, 511], {"skip_special_tokens": False}, "a[PAD]", 3, ("stop", None)),
    ],
)
def test_text_ends_alike_streamed_and_whole(client, say, data, fields, text, tokens, reasons):
    say(data)
    whole = complete(client, prompt="Q:", **fields)
    assert whole["usage"]["completion_tokens"] == tokens
    pieces = [chunk["choices"][0] for chunk in stream(client, prompt="Q:", **fields)]
    for choices in (whole["choices"], pieces):
        assert "".join(choice["text"] for choice in choices) == text
        assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == reasons


def test_min_p_keeps_only_the_tokens_that_are_likely_enough(client):
    likely = WANT["short.greedy_logits"][0].softmax(0).topk(3)
    share = float(likely.values[1:].mean() / likely.values[0])
    fields = {"temperature": 1, "min_p": share, "n": 24, "seed": 0, "return_token_ids": True}
    choices = complete(client, prompt=SHORT, max_tokens=1, **fields)["choices"]
    assert {choice["token_ids"][0] for choice in choices} == set(likely.indices[:2].tolist())


def test_concurrent_clients_each_get_their_own_answer(client):
    def first_token(length):
        body = complete(client, prompt=SHORT[:length], max_tokens=2, return_token_ids=True)
        return body["choices"][0]["token_ids"][0]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(first_token, range(1, 13))) == WANT["short.logits"].argmax(1).tolist()


@pytest.mark.parametrize(
    ("fields", "status", "param"),
    [
        ({"prompt": None}, 400, "prompt"),
        ({"prompt": ""}, 400, "prompt"),
        ({"prompt": []}, 400, "prompt"),
        ({"prompt": [512]}, 400, "prompt"),
        ({"prompt": [1, "a"]}, 400, "prompt"),
        ({"prompt": [True]}, 400, "prompt"),
        ({"prompt": {"a": 1}}, 400, "prompt"),
        ({"prompt": [1] * 4096}, 400, "prompt"),
        ({"prompt": "a" * 5000, "stream": True}, 400, "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, 400, "prompt"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"logit_bias": {"512": 1}}, 400, "logit_bias"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"stop": 0}, 400, "stop"),
        ({"suffix": "x"}, 400, "suffix"),
        ({"best_of": 2}, 400, "best_of"),
        ({"prompt_logprobs": 21}, 400, "prompt_logprobs"),
        ({"model": "gpt-4"}, 404, "model"),
    ],
)
def test_a_bad_field_is_named_in_an_openai_error(client, fields, status, param):
    response = client.post("/v1/completions", json={"prompt": [1], **fields})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (status, param)
    assert error["type"] == "invalid_request_error" and param in error["message"]


@pytest.mark.parametrize(
    ("path", "content", "status"),
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"\xff\xff\xff", 400),
        ("/v1/completions", b'{"prompt": [1], "n": "\\ud800"}', 400),
        ("/v1/completions", b" " * 101, 413),
        ("/v1/nothing", b"{}", 404),
        ("/health", b"{}", 405),
    ],
)
def test_a_bad_body_or_path_is_an_openai_error(client, monkeypatch, path, content, status):
    monkeypatch.setattr(uploads, "MAX_BODY_BYTES", 100)
    response = client.post(path, content=content)
    assert response.status_code == status and response.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_with_a_byte_order_mark_and_nulls_is_read(client, encoding):
    body = {"prompt": SHORT, "max_tokens": 1, "stop": None, "top_k": 1, "return_token_ids": True}
    response = client.post("/v1/completions", content=json.dumps(body).encode(encoding))
    assert response.json()["choices"][0]["token_ids"] == GREEDY[:1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("padding", [0, 5 << 20], ids=["small", "large"])
def test_an_integer_has_at_most_400_digits_in_a_body_of_any_size(client, encoding, padding):
    def post(value):
        text = f'{{"prompt": [1], "max_tokens": 1, "unknown": {value}{" " * padding}}}'
        return client.post("/v1/completions", content=text.encode(encoding))

    digits = "1234567890" * 40
    assert post(digits).status_code == post(f'"{digits}1"').status_code == 200
    refused = post(f"{digits}1")
    assert refused.status_code == 400 and "400 digits" in refused.json()["error"]["message"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_client_that_leaves_frees_its_request(client, engine, monkeypatch, streamed):
    added, aborted = threading.Event(), threading.Event()
    add, abort = engine.add, engine.abort
    monkeypatch.setattr(engine, "add", lambda request: (add(request), added.set()))
    monkeypatch.setattr(engine, "abort", lambda request: (abort(request), aborted.set()))
    connection = http.client.HTTPConnection(client.base_url.host, client.base_url.port)
    body = {"prompt": SHORT, "max_tokens": 4000, "ignore_eos": True, "stream": streamed}
    connection.request("POST", "/v1/completions", json.dumps(body))
    assert added.wait(60)
    connection.close()
    assert aborted.wait(60)
    assert_all_free(engine.scheduler, engine.capacity)


def test_a_request_that_fails_gets_an_error_and_the_next_is_served(client, say):
    say([9999])
    response = client.post("/v1/completions", json={"prompt": [1]})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert stream(client, prompt=[1]) == [response.json()]
    say(b"ok")
    assert complete(client, prompt=[1])["choices"][0]["text"] == "ok"


def test_a_checkpoint_without_a_tokenizer_serves_ids():
    with fp32_llm() as llm, serving(llm.engine) as client:
        assert complete(client, prompt=SHORT, max_tokens=2)["choices"][0]["token_ids"] == GREEDY[:2]
        response = client.post("/v1/completions", json={"prompt": "hello"})
        assert response.status_code == 400 and "send token ids" in response.text

"""Slow and greedy clients cost the others nothing, and the operator can see what happened."""

import logging
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kimi_k3_vl.chat.grammar.constraint import Grammars
from kimi_k3_vl.chat.images import sources
from kimi_k3_vl.chat.tokenizer import Tokenizer
from kimi_k3_vl.server import access, app
from tests.chat.support import image_part, json_schema, tool, user, write_vocabulary
from tests.server.chatting import URL, random_llm
from tests.server.costly import ROUTES, asking, looking
from tests.server.support import complete, half_sent, metrics, serving, slow_host, status_of

MIB = 1 << 20
SECRET = "hunter2"
SHORT = {"messages": [user()], "max_tokens": 1, "reasoning_effort": "none"}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = write_vocabulary(tmp_path_factory.mktemp("chat"))
    with random_llm(folder, allowed_media_domains=["127.0.0.1"]) as llm:
        yield llm.engine


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_slow_fetches_hold_no_thread_and_end_at_one_deadline(engine, monkeypatch):
    monkeypatch.setattr(sources, "_FETCH_SECONDS", 3)
    paths = [URL, "/v1/responses", "/v1/messages"] * 3
    with (
        slow_host() as (host, connections),
        serving(engine) as client,
        ThreadPoolExecutor(9) as pool,
    ):
        urls = [f"http://{host}/{n}" for n in range(6)]
        bodies = [looking(path, urls) | {"max_tokens": 1} for path in paths]
        slow = [pool.submit(client.post, p, json=b) for p, b in zip(paths, bodies, strict=True)]
        wait_until(lambda: len(connections) == 6 * len(paths))
        assert client.post("/tokenize", json={"prompt": "Hi"}).is_success
        assert not all(each.done() for each in slow)
        for response in (each.result() for each in slow):
            assert response.status_code == 400 and "more than 3 seconds" in response.text


@pytest.mark.parametrize(
    ("owner", "method", "fields"),
    [
        (Grammars, "compile", {"response_format": json_schema({"const": SECRET})}),
        (Tokenizer, "encode_blocks", {"messages": [user(SECRET * 30_000)]}),
    ],
    ids=["schemas", "tokenizing"],
)
def test_slow_preparation_cannot_take_the_threads_of_other_requests(
    engine, monkeypatch, owner, method, fields
):
    entered, gate, original = threading.Event(), threading.Event(), getattr(owner, method)

    def slow(self, subject, *others, **options):
        if SECRET in str(subject):
            entered.set()
            gate.wait()
        return original(self, subject, *others, **options)

    monkeypatch.setattr(owner, method, slow)
    with serving(engine) as client, ThreadPoolExecutor(8) as pool:
        stuck = [pool.submit(client.post, URL, json=SHORT | fields) for _ in range(8)]
        try:
            assert entered.wait(60)
            assert client.post(URL, json=SHORT).is_success
            complete(client, prompt="Hi", max_tokens=1)
        finally:
            gate.set()
        assert all(each.result().status_code < 500 for each in stuck)


def test_an_upload_that_stops_times_out_on_every_route(engine):
    with serving(engine, upload_timeout=0.3) as client:
        connections = [half_sent(client, path) for path in ROUTES]
        assert list(map(status_of, connections)) == [408] * len(ROUTES)


def test_uploads_share_a_budget_that_keeps_room_for_small_requests(engine):
    def status(size):
        return client.post("/tokenize", content=b'{"prompt": "a"}' + b" " * size).status_code

    def only_a_small_one_fits_beside_a_stalled_upload():
        """It is false if the stalled upload arrives last, since that one is then refused."""
        with half_sent(client, declared=6 * MIB, sent=4 * MIB):
            time.sleep(0.1)
            refused = status(3 * MIB) == 429
            assert status(MIB // 2) == 200
            return refused and status(3 * MIB) == 429

    with serving(engine, max_upload_mib=8) as client:
        assert (status(7 * MIB), status(5 * MIB)) == (413, 200)
        wait_until(only_a_small_one_fits_beside_a_stalled_upload)
        wait_until(lambda: status(3 * MIB) == 200)


def test_prompts_share_a_budget_too(engine):
    with serving(engine, max_prompt_mib=1) as client:
        response = client.post("/v1/completions", json={"prompt": [[1] * 1000] * 40})
        assert response.status_code == 413 and "--max_prompt_mib" in response.text
        complete(client, prompt=[1], max_tokens=1)


def test_a_connection_that_never_finishes_its_headers_is_closed(engine, monkeypatch):
    monkeypatch.setattr(app, "_HEADER_SECONDS", 0)
    with serving(engine, keep_alive_timeout=1) as client:
        address = client.base_url.host, client.base_url.port
        with socket.create_connection(address, 60) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost")
            assert connection.recv(1) == b""


def test_a_request_keeps_the_id_that_it_brought_or_gets_one(engine):
    def request_id(path, **headers):
        return client.post(path, json={"prompt": "a"}, headers=headers).headers["x-request-id"]

    with serving(engine) as client:
        assert request_id("/tokenize", **{"X-Request-Id": "trace-7"}) == "trace-7"
        made = [request_id("/tokenize"), request_id("/nothing")]
        made += [request_id("/tokenize", **{"X-Request-Id": bad}) for bad in ("a b", "a" * 500)]
        assert len(set(made)) == 4 and {len(each) for each in made} == {32}


REFUSED = [
    (URL, {"model": SECRET}, 404, "the model does not exist"),
    (URL, {"messages": [{"role": SECRET}]}, 400, "messages[0].role"),
    (URL, {"temperature": SECRET}, 400, "temperature"),
    (URL, {"logit_bias": {SECRET: 1}}, 400, "logit_bias"),
    (URL, {"tools": [tool(f"{SECRET}!")]}, 400, "tools[0].function.name"),
    (URL, {"tool_choice": tool(SECRET)}, 400, "no tool has that name"),
    (URL, {"messages": [user([image_part(f"file:///{SECRET}")])]}, 400, "reading files is off"),
    (URL, {"response_format": json_schema({"$ref": f"#/{SECRET}"})}, 400, "response_format"),
    ("/v1/completions", {"prompt": SECRET * 1000}, 400, "maximum context length"),
    ("/v1/responses", {"input": [{"type": SECRET}]}, 400, "input[0].type"),
    ("/v1/messages", {"tool_choice": {"type": SECRET}}, 400, "tool_choice.type"),
    (f"/{SECRET}", {}, 404, "Not Found"),
]


def test_a_refusal_is_logged_and_counted_without_the_clients_text(engine, caplog):
    caplog.set_level(logging.INFO)
    with serving(engine) as client:
        for n, (path, fields, _, _) in enumerate(REFUSED):
            body = asking(path, SECRET) | {"max_tokens": 1} | fields
            client.post(path, json=body, headers={"X-Request-Id": f"id-{n}"})
        client.get("/health")
        seen = metrics(client)
    lines = [r.getMessage() for r in caplog.records if r.name == access.logger.name]
    for n, (line, (path, _, status, cause)) in enumerate(zip(lines, REFUSED, strict=True)):
        assert line.startswith(f"request id-{n} {path if path in ROUTES else 'other'} {status} ")
        assert cause in line and SECRET not in line
    assert seen[f"kimi_k3_http_responses_total {URL} 400"] == 7
    assert seen["kimi_k3_http_responses_total other 404"] == 1


def test_a_bug_is_a_500_whose_stack_is_logged_without_its_message(engine, caplog, monkeypatch):
    monkeypatch.setattr(Tokenizer, "encode_blocks", lambda _, text, **options: {}[text])
    with serving(engine) as client:
        response = client.post("/v1/completions", json={"prompt": SECRET})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert response.headers["x-request-id"] in caplog.text and "KeyError" in caplog.text
    assert "intake.py" in caplog.text and SECRET not in caplog.text

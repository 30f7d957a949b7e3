"""The server under pressure and in failure, and what it reports."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import pytest
from PIL import Image

from kimi_k3_vl.cli.main import main
from kimi_k3_vl.layers import vision
from kimi_k3_vl.server import app, endpoint
from kimi_k3_vl.server.routes import GENERATING
from tests.chat.support import (
    ANSWER,
    FINISH,
    data_url,
    image_bytes,
    image_part,
    user,
    write_vocabulary,
)
from tests.runner.support import assert_all_free
from tests.server.chatting import chatting, random_llm
from tests.server.costly import asking
from tests.server.support import complete, metrics, serving, stream

ENDLESS = {"prompt": [1], "max_tokens": 1000, "ignore_eos": True, "stream": True}


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(app, "_FAILED_SECONDS", 60)  # until the test stops the server
    return lambda **options: random_llm(write_vocabulary(tmp_path), **options).engine


@contextmanager
def held(engine):
    """Steps wait until the block ends."""
    gate, run = threading.Event(), engine.worker.execute
    engine.worker.execute = lambda *arguments: gate.wait() and run(*arguments)
    try:
        yield
    finally:
        gate.set()


def opened(client, **body):
    """A stream whose request has been queued."""
    request = client.build_request("POST", "/v1/completions", json=ENDLESS | body)
    return client.send(request, stream=True)


def test_a_full_queue_answers_429_until_there_is_room(start):
    engine = start(max_batch_size=1)
    with serving(engine, max_queue_size=1) as client:
        with held(engine):
            streams = [opened(client, max_tokens=2) for _ in range(2)]
            for path, body in (("completions", ENDLESS), ("chat/completions", {"messages": []})):
                response = client.post(f"/v1/{path}", json=body)
                assert (response.status_code, response.headers["retry-after"]) == (429, "1")
                assert response.json()["error"]["code"] == "queue_full"
        assert all(b'"length"' in response.read() for response in streams)
        complete(client, prompt=[1], max_tokens=1)
        assert metrics(client)["kimi_k3_requests_refused_total"] == 2


def test_each_choice_of_a_call_needs_room_in_the_queue(start):
    engine = start(max_batch_size=1)
    with serving(engine, max_queue_size=2) as client:
        never = client.post("/v1/completions", json={"prompt": [[1]] * 8, "n": 128})
        assert never.status_code == 400 and "allow 3 in all" in never.text
        with held(engine):
            first = opened(client, max_tokens=1)
            chat = {"messages": [user()], "n": 3}
            assert client.post("/v1/chat/completions", json=chat).status_code == 429
            assert client.post("/v1/completions", json={"prompt": ["a"] * 3}).status_code == 429
        first.read()
        assert len(complete(client, prompt=[1], n=3, max_tokens=1)["choices"]) == 3


def test_a_stream_that_waits_gets_comments(start, monkeypatch):
    monkeypatch.setattr(endpoint, "_HEARTBEAT_SECONDS", 0.05)
    engine = start(max_batch_size=1)
    with serving(engine) as client, held(engine):
        for path in GENERATING:
            body = asking(path, "Hi") | {"max_tokens": 1, "stream": True}
            with client.stream("POST", path, json=body) as response:
                comments = (line for line in response.iter_lines() if line.startswith(":"))
                assert [next(comments), next(comments)] == [": keep-alive"] * 2


def test_a_client_that_reads_nothing_holds_up_nobody(start):
    engine = start(max_batch_size=8)
    # More than the sockets can buffer: each chunk repeats a long name.
    with serving(engine, name="k" * 500_000) as client, socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect((client.base_url.host, client.base_url.port))
        body = json.dumps(ENDLESS | {"n": 7, "max_tokens": 12})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: k3\r\nContent-Length: {len(body)}\r\n\r\n"
        reader.sendall((head + body).encode())
        assert reader.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        reply = complete(client, prompt=[2], max_tokens=16, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 16
        assert_all_free(engine.scheduler, engine.capacity)


def test_a_failed_step_ends_the_open_requests_and_fails_the_health_check(start):
    engine = start(max_batch_size=1)
    with serving(engine) as client:
        with held(engine):
            streams = [opened(client) for _ in range(2)]
            engine.worker.last.models[0].forward = lambda *_: 1 / 0
        assert all(b"the engine failed: division" in response.read() for response in streams)
        for response in (client.get("/health"), client.post("/v1/completions", json=ENDLESS)):
            assert response.status_code == 503 and "division" in response.text


def test_a_step_that_makes_no_progress_is_a_failure(start):
    engine = start()
    with serving(engine, stall_timeout=0.3) as client, held(engine):
        (event,) = stream(client, prompt=[1])
        assert "a rank has stalled for 0.3 s" in event["error"]["message"]
        assert client.get("/health").status_code == 503


def test_a_vision_tower_that_outlasts_the_stall_timeout_is_progress(start, monkeypatch):
    def slow(queries, *others, **options):
        if others[0].shape[2] == 44 * 44:  # Each layer of the tower then takes 2.4 s.
            time.sleep(queries.shape[2] / 800)
        return attend(queries, *others, **options)

    attend = vision.F.scaled_dot_product_attention
    monkeypatch.setattr(vision.F, "scaled_dot_product_attention", slow)
    photo = data_url(image_bytes(Image.new("RGB", (44 * 14, 44 * 14)), "JPEG"))
    with chatting(start(max_num_tokens=128), stall_timeout=2) as chat:
        reply = chat.whole(messages=[user([image_part(photo)])], max_tokens=1)
        assert reply["usage"]["prompt_tokens"] > 22 * 22
        assert metrics(chat.http)["kimi_k3_time_to_first_token_seconds_sum"] > 2


def test_the_next_turn_of_a_chat_reuses_the_last_prompt_and_reply_and_says_so(start):
    script = "Hm." + ANSWER + "x1" * 34 + FINISH
    with chatting(start(kv_cache_config={"enable_block_reuse": True})) as chat:
        first = chat.whole(script, temperature=0, return_token_ids=True)
        history = [user(), first["choices"][0]["message"], user("And?")]
        usage = chat.chunks(messages=history, max_tokens=1)[-1]["usage"]
        seen = metrics(chat.http)
    prompt, reply = len(first["prompt_token_ids"]), first["usage"]["completion_tokens"]
    assert first["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert prompt < cached == (prompt + reply) // 64 * 64 == seen["kimi_k3_cached_tokens_total"]
    assert seen["kimi_k3_cache_info 1 float32"] == 1
    assert seen["kimi_k3_pages_reusable"] >= cached // 64 and seen["kimi_k3_snapshots"] >= 1


def test_the_benchmark_and_the_metrics_count_the_same_requests(start, tmp_path, capsys):
    with serving(start(stream_interval=2)) as client:
        address = f"--host 127.0.0.1 --port {client.base_url.port} --json {tmp_path}/out.json"
        line = f"bench serve {address} --random-output-len 5 --max-concurrency 2 --num-prompts 3"
        assert main([*line.split(), "--random-input-len", "20"]) == 0
        seen = metrics(client)
        assert main([*line.split(), "--random-input-len", "2000"]) == 2
    assert "max_seq_len is 1024" in capsys.readouterr().err
    result = json.loads((tmp_path / "out.json").read_text())
    totals = [result[key] for key in ("completed", "total_input_tokens", "total_output_tokens")]
    assert totals == [3, 60, 15]
    latency = result["mean_ttft_ms"] + 4 * result["mean_tpot_ms"]
    assert result["mean_e2el_ms"] == pytest.approx(latency)
    assert result["mean_itl_ms"] == pytest.approx(2 * result["mean_tpot_ms"])
    # The warm-up adds a request of 8 and 4 tokens.
    for name, value in {
        "requests_finished_total length": 4,
        "prompt_tokens_total": 68,
        "generation_tokens_total": 19,
        "time_to_first_token_seconds_count": 4,
        "inter_token_latency_seconds_count": 15,
        "requests_running": 0,
        "pages_used": 0,
    }.items():
        assert seen[f"kimi_k3_{name}"] == value, name
    assert seen["kimi_k3_steps_total decode"] and seen["kimi_k3_steps_total prefill"]

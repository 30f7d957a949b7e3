"""Mixed requests against a cache that is too small for them, each held to its answer when alone.

Beside them are clients that send costly bodies, stop uploading, or name images on a slow host.
python -m tests.server.soak MODEL --requests 2000 takes any checkpoint with a tokenizer and a tower.
"""

import argparse
import gc
import json
import random
import ssl
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from statistics import median

import httpx
from PIL import Image

from kimi_k3_vl import LLM
from kimi_k3_vl.cli.serve import tune_process
from kimi_k3_vl.runner.request import Request
from kimi_k3_vl.server.body import MAX_BODY_BYTES
from tests.chat.support import data_url, image_bytes, image_part, json_schema, user
from tests.runner.support import assert_all_free
from tests.server.costly import ROUTES, SHAPES, costly_body, draw_size, looking
from tests.server.support import half_sent, metrics, serving, slow_host, status_of

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SYSTEM = {"role": "system", "content": "Think of the question, and answer it in a few words. " * 4}
ALONE = {"max_batch_size": 1, "disable_overlap_scheduler": True}
CROWDED = {
    "max_batch_size": 16,
    "max_num_tokens": 256,
    "kv_cache_config": {"max_tokens": 768, "enable_block_reuse": True},
    "allowed_media_domains": ["127.0.0.1"],
}
SETTINGS = {"max_queue_size": 512, "upload_timeout": 10}
NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It spares each client loading certificates.
BAD = [
    (CHAT, {"messages": []}),
    (CHAT, {"messages": [user([image_part(data_url(b"no image"))])]}),
    (CHAT, {"messages": [user()], "response_format": json_schema({"type": "nothing"})}),
    (TEXT, {"prompt": [1] * 600}),
    (TEXT, {"prompt": [[1]] * 8, "n": 128}),
    (TEXT, {"prompt": [1], "temperature": -1}),
]


def make_case(rng, kind):
    """A path and a body. Sampled ones have seeds, so each has one right answer."""
    question = f"What is {rng.randrange(1000)} + {rng.randrange(1000)}?"
    body = {"max_tokens": rng.randint(4, 24), "return_token_ids": True, "seed": rng.getrandbits(30)}
    body |= rng.choice([{"temperature": 0}, {"top_p": 0.9}, {"frequency_penalty": 1}])
    if kind == "ids":  # The reply crosses into another page.
        prompt = rng.choices(range(256), k=rng.choice([64, 128]) - rng.randint(1, 3))
        return TEXT, body | {"prompt": prompt, "ignore_eos": True}
    if kind == "image":
        image = Image.frombytes("RGB", (56, 56), rng.randbytes(56 * 56 * 3))
        question = [image_part(data_url(image_bytes(image))), {"type": "text", "text": "What?"}]
    if kind == "grammar":
        schema = {"type": "array", "items": {"enum": rng.sample(range(100), 3)}}
        body |= {"response_format": json_schema(schema), "reasoning_effort": "none"}
    return CHAT, body | {"messages": [SYSTEM, user(question)]}


def connect(url):
    """Each call has a client of its own, since httpx's pool is slow with many connections."""
    return httpx.Client(base_url=url, timeout=280, verify=NO_TLS, trust_env=False)


def send(url, path, body, how):
    """The status and the tokens. A client that leaves reads only the first of them."""
    body = body | {"stream": how != "whole"}
    with connect(url) as client, client.stream("POST", path, json=body) as response:
        if response.status_code != 200 or how == "whole":
            choices = json.loads(response.read()).get("choices", [{}])
            return response.status_code, choices[0].get("token_ids")
        tokens = []
        for line in response.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                assert "error" not in chunk, chunk
                tokens += chunk["choices"][0].get("token_ids", [])
            if tokens and how == "leave":
                break
        return 200, tokens


@cache
def photo():
    return data_url(image_bytes(Image.new("RGB", (4032, 3024), "red"), "JPEG"))


def hostile_calls(rng, url, host, count, largest):
    """Each is its sort, a function that gives its status, and the statuses that are right."""

    def post(path, make_body):
        with connect(url) as client:
            return client.post(path, content=make_body()).status_code

    def stop_uploading(path):
        with connect(url) as client:
            return status_of(half_sent(client, path, largest, largest // 8))

    def showing(urls):
        path = rng.choice([CHAT, "/v1/responses", "/v1/messages"])
        return partial(post, path, partial(json.dumps, looking(path, urls) | {"max_tokens": 1}))

    yield "half-sent", partial(stop_uploading, rng.choice(ROUTES)), {408}
    yield "slow host", showing([f"http://{host}/{n}" for n in range(6)]), {400}
    yield "photo", showing([photo()]), {200, 400}  # The checkpoint may shrink it to fit.
    for index in range(count):
        size = draw_size(rng, 4000, largest) if index % 4 else largest
        shape, path = rng.choice(SHAPES), rng.choice(ROUTES)
        make_body = partial(costly_body, shape, path, size)
        yield "costly", partial(post, path, make_body), {200, 400, 404, 408, 413, 429}


@contextmanager
def probing(url, delays):
    """Asks for /health ten times a second, and adds each answer's delay to `delays`."""
    done = threading.Event()

    def probe():
        with connect(url) as client:
            while not done.wait(0.1):
                start = time.monotonic()
                client.get("/health").raise_for_status()
                delays.append(time.monotonic() - start)

    with ThreadPoolExecutor(1) as pool:
        prober = pool.submit(probe)
        try:
            yield
        finally:
            done.set()
        prober.result()


def send_all(url, calls, concurrency, hostile=()):
    """The calls' replies. The hostile calls run beside them, and their statuses are checked."""
    with ThreadPoolExecutor(concurrency) as pool, ThreadPoolExecutor(6) as others:
        statuses = [others.submit(call) for _, call, _ in hostile]
        replies = list(pool.map(lambda call: send(url, *call), calls))
    for (sort, _, right), status in zip(hostile, statuses, strict=True):
        assert status.result() in right, sort
    return replies


def live_requests():
    gc.collect()
    return sum(type(each) is Request for each in gc.get_objects())


def soak(model, requests, cases, concurrency=64, rounds=1, largest=MAX_BODY_BYTES, **options):
    """Returns the metrics after each round, the number of calls of each sort, and the delays of
    /health."""
    rng, options = random.Random(0), {"dtype": "float32", "max_seq_len": 512, **options}
    kinds = ["ids", "chat", "image", "grammar"]
    cases = [make_case(rng, kinds[index % len(kinds)]) for index in range(cases)]
    alone = options | ALONE | {"pipeline_parallel_size": 1}
    with LLM(model, **alone) as llm, serving(llm.engine) as client:
        answers = send_all(client.base_url, [(*case, "whole") for case in cases], 1)
    assert all(status == 200 and tokens for status, tokens in answers), answers
    good, bad = list(zip(cases, answers, strict=True)), [(case, (400, None)) for case in BAD]
    reports, sorts, delays, before = [], Counter(), [], live_requests()
    with (
        LLM(model, **options, **CROWDED) as llm,
        serving(llm.engine, **SETTINGS) as client,
        slow_host() as (host, _),
    ):
        for _ in range(rounds):
            chosen = [rng.choice(bad if rng.random() < 0.1 else good) for _ in range(requests)]
            hows = rng.choices(["whole", "stream", "leave"], [4, 4, 1], k=requests)
            calls = [(*case, how) for (case, _), how in zip(chosen, hows, strict=True)]
            hostile = list(hostile_calls(rng, client.base_url, host, requests // 10, largest))
            with probing(client.base_url, delays):
                replies = send_all(client.base_url, calls, concurrency, hostile)
            for (case, (status, tokens)), how, reply in zip(chosen, hows, replies, strict=True):
                assert reply == (status, tokens and tokens[: 1 if how == "leave" else None]), case
                sorts[how if status == 200 else "bad"] += 1
            sorts.update(sort for sort, _, _ in hostile)
            # The engine takes its jobs in order, so this follows the last client's leaving.
            client.post(TEXT, json={"prompt": [1], "max_tokens": 1}).raise_for_status()
            assert_all_free(llm.engine.scheduler, llm.engine.capacity)
            # The engine still holds the requests of its last step.
            assert live_requests() <= before + CROWDED["max_batch_size"]
            reports.append(metrics(client))
    return reports, sorts, delays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--pp_size", type=int, default=1, help="the number of pipeline stages")
    parser.add_argument("--dummy", action="store_true", help="use random weights")
    args = parser.parse_args()
    options = {"load_format": "dummy" if args.dummy else "auto"}
    options["pipeline_parallel_size"] = args.pp_size
    tune_process()
    reports, sorts, delays = soak(args.model, args.requests // 4, 48, rounds=4, **options)
    megabytes = [round(report["process_resident_memory_bytes"] / 1e6) for report in reports]
    print(dict(sorts), f"resident MB after each quarter: {megabytes}")
    for name in ("preemptions", "prompt_tokens", "cached_tokens", "generation_tokens"):
        print(name, int(reports[-1][f"kimi_k3_{name}_total"]))
    print(f"/health: median {median(delays):.3f} s, worst {max(delays):.3f} s of {len(delays)}")
    assert max(delays) < 1, "/health was slow"
    assert megabytes[-1] <= 1.02 * megabytes[1], "memory grew"


if __name__ == "__main__":
    main()

"""Mixed requests against a cache that is too small for them, each held to its answer when alone.

python -m tests.server.soak MODEL --requests 2000 takes any checkpoint with a tokenizer and a tower.
"""

import argparse
import asyncio
import gc
import json
import random
from collections import Counter

import aiohttp
from PIL import Image

from kimi_k3_vl import LLM
from kimi_k3_vl.runner.request import Request
from tests.chat.support import data_url, image_bytes, image_part, json_schema, user
from tests.runner.support import assert_all_free
from tests.server.support import metrics, serving

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SYSTEM = {"role": "system", "content": "Think of the question, and answer it in a few words. " * 4}
ALONE = {"max_batch_size": 1, "disable_overlap_scheduler": True}
CROWDED = {
    "max_batch_size": 16,
    "max_num_tokens": 256,
    "kv_cache_config": {"max_tokens": 768, "enable_block_reuse": True},
}
BAD = [
    (CHAT, {"messages": []}),
    (CHAT, {"messages": [user([image_part(data_url(b"no image"))])]}),
    (CHAT, {"messages": [user()], "response_format": json_schema({"type": "nothing"})}),
    (TEXT, {"prompt": [1] * 600}),
    (TEXT, {"prompt": [1], "temperature": -1}),
]


def make_case(rng, kind):
    """A path and a body. Sampled ones have seeds, so each has one right answer."""
    question = f"What is {rng.randrange(1000)} + {rng.randrange(1000)}?"
    body = {"max_tokens": rng.randint(4, 24), "return_token_ids": True, "seed": rng.getrandbits(30)}
    body |= rng.choice([{"temperature": 0}, {"top_p": 0.9}, {"frequency_penalty": 1}])
    if kind == "ids":  # the reply crosses into another page
        prompt = rng.choices(range(256), k=rng.choice([64, 128]) - rng.randint(1, 3))
        return TEXT, body | {"prompt": prompt, "ignore_eos": True}
    if kind == "image":
        image = Image.frombytes("RGB", (56, 56), rng.randbytes(56 * 56 * 3))
        question = [image_part(data_url(image_bytes(image))), {"type": "text", "text": "What?"}]
    if kind == "grammar":
        schema = {"type": "array", "items": {"enum": rng.sample(range(100), 3)}}
        body |= {"response_format": json_schema(schema), "reasoning_effort": "none"}
    return CHAT, body | {"messages": [SYSTEM, user(question)]}


async def send(session, path, body, how):
    """The status and the tokens. A client that leaves reads only the first of them."""
    async with session.post(path, json=body | {"stream": how != "whole"}) as response:
        if response.status != 200 or how == "whole":
            choices = (await response.json()).get("choices", [{}])
            return response.status, choices[0].get("token_ids")
        tokens = []
        async for line in response.content:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                assert "error" not in chunk, chunk
                tokens += chunk["choices"][0].get("token_ids", [])
            if tokens and how == "leave":
                response.close()
                break
        return 200, tokens


def send_all(client, calls, concurrency):
    async def run():
        connector = aiohttp.TCPConnector(limit=concurrency)
        timeout = aiohttp.ClientTimeout(sock_read=280)
        url = str(client.base_url)
        async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
            return await asyncio.gather(*(send(session, *call) for call in calls))

    return asyncio.run(run())


def live_requests():
    gc.collect()
    return sum(type(each) is Request for each in gc.get_objects())


def soak(model, requests, cases, concurrency=64, rounds=1, **options):
    """Returns the server's metrics after each round, and how many calls there were of each sort."""
    rng, options = random.Random(0), {"dtype": "float32", "max_seq_len": 512, **options}
    kinds = ["ids", "chat", "image", "grammar"]
    cases = [make_case(rng, kinds[index % len(kinds)]) for index in range(cases)]
    with LLM(model, **options, **ALONE) as llm, serving(llm.engine) as client:
        answers = send_all(client, [(*case, "whole") for case in cases], 1)
    assert all(status == 200 and tokens for status, tokens in answers), answers
    good, bad = list(zip(cases, answers, strict=True)), [(case, (400, None)) for case in BAD]
    reports, sorts, before = [], Counter(), live_requests()
    with LLM(model, **options, **CROWDED) as llm, serving(llm.engine) as client:
        for _ in range(rounds):
            chosen = [rng.choice(bad if rng.random() < 0.1 else good) for _ in range(requests)]
            hows = rng.choices(["whole", "stream", "leave"], [4, 4, 1], k=requests)
            calls = [(*case, how) for (case, _), how in zip(chosen, hows, strict=True)]
            replies = send_all(client, calls, concurrency)
            for (case, (status, tokens)), how, reply in zip(chosen, hows, replies, strict=True):
                assert reply == (status, tokens and tokens[: 1 if how == "leave" else None]), case
                sorts[how if status == 200 else "bad"] += 1
            # The engine takes its jobs in order, so this follows the last client's leaving.
            client.post(TEXT, json={"prompt": [1], "max_tokens": 1}).raise_for_status()
            assert_all_free(llm.engine.scheduler, llm.engine.capacity)
            assert live_requests() <= before + CROWDED["max_batch_size"]  # the last step's
            reports.append(metrics(client))
    return reports, sorts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--dummy", action="store_true", help="use random weights")
    args = parser.parse_args()
    weights = "dummy" if args.dummy else "auto"
    reports, sorts = soak(args.model, args.requests // 4, 48, rounds=4, load_format=weights)
    megabytes = [round(report["process_resident_memory_bytes"] / 1e6) for report in reports]
    print(dict(sorts), f"resident MB after each quarter: {megabytes}")
    for name in ("preemptions", "prompt_tokens", "cached_tokens", "generation_tokens"):
        print(name, int(reports[-1][f"kimi_k3_{name}_total"]))
    assert megabytes[-1] <= 1.02 * megabytes[1], "memory grew"


if __name__ == "__main__":
    main()

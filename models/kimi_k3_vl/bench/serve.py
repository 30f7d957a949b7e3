"""A streaming client, with the definitions and result keys of `benchmark_serving`."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

_IDS = range(256)  # in every vocabulary, and never a control token


@dataclass(frozen=True)
class Reply:
    """Times are seconds after the request was sent."""

    arrivals: list[float]  # of each chunk that had tokens
    input_tokens: int
    output_tokens: int


async def measure(
    url: str, input_len: int, output_len: int, num_prompts: int, concurrency: int,
    api_key: str | None = None, **sampling: Any,
) -> dict[str, Any]:  # fmt: skip
    """Prompts are random, and new in each run, so that none finds a cached prefix."""

    def body(input_len: int, output_len: int) -> dict[str, Any]:
        return {
            "prompt": random.choices(_IDS, k=input_len),
            "max_tokens": output_len,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **sampling,
        }

    async def client() -> list[Reply]:
        return [await _send(session, url, each) for each in bodies]

    bodies = iter([body(input_len, output_len) for _ in range(num_prompts)])
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30),
    ) as session:
        try:
            await _send(session, url, body(min(input_len, 8), min(output_len, 4)))  # a warm-up
            start = time.perf_counter()
            replies = await asyncio.gather(*(client() for _ in range(concurrency)))
        except aiohttp.ClientError as error:
            raise OSError(f"no reply from {url}: {error}") from None
        duration = time.perf_counter() - start
    return {"max_concurrency": concurrency} | summarize([r for rs in replies for r in rs], duration)


def summarize(replies: list[Reply], duration: float) -> dict[str, Any]:
    inputs, outputs = sum(r.input_tokens for r in replies), sum(r.output_tokens for r in replies)
    result: dict[str, Any] = {
        "completed": len(replies),
        "duration": duration,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(replies) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
    several = [reply for reply in replies if reply.output_tokens > 1]
    for name, seconds in {
        "ttft": [reply.arrivals[0] for reply in replies],
        "tpot": [(r.arrivals[-1] - r.arrivals[0]) / (r.output_tokens - 1) for r in several],
        "itl": [gap for reply in replies for gap in np.diff(reply.arrivals)],
        "e2el": [reply.arrivals[-1] for reply in replies],
    }.items():
        ms = 1000 * np.array(seconds or [0])
        result[f"mean_{name}_ms"] = float(ms.mean())
        result[f"median_{name}_ms"] = float(np.median(ms))
        result[f"p99_{name}_ms"] = float(np.percentile(ms, 99))
    return result


async def _send(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Reply:
    start, arrivals, usage = time.perf_counter(), [], None
    async with session.post(f"{url}/v1/completions", json=body) as response:
        if response.status != 200:
            raise OSError(f"{url} answered {response.status}: {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            now, chunk = time.perf_counter(), json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise OSError(f"a request failed: {json.dumps(chunk['error'])}")
            if chunk.get("choices"):
                arrivals.append(now - start)
            usage = chunk.get("usage") or usage
    if not arrivals or not usage:
        raise OSError(f"a stream from {url} ended without its tokens or its usage")
    return Reply(arrivals, usage["prompt_tokens"], usage["completion_tokens"])

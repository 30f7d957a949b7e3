"""The streaming client of the server benchmarks, and the statistics of its replies."""

import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from typing import Any

import httpx
import numpy as np

_IDS = range(256)  # These are in every vocabulary, and none is a control token.


@dataclass(frozen=True)
class Reply:
    """Times are seconds after the request was sent."""

    arrivals: list[float]  # There is one for each chunk that had tokens.
    token_ids: list[int]  # This is empty unless the server sent them.
    input_tokens: int
    cached_tokens: int
    output_tokens: int


def random_ids(count: int) -> list[int]:
    """The ids are new in each run, so that a prompt finds no prefix cached by an earlier one."""
    return random.choices(_IDS, k=count)


def connect(url: str, api_key: str | None) -> httpx.Client:
    """Each stream needs a client of its own, as a shared pool takes time quadratic in its size."""
    return httpx.Client(
        base_url=url,
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=httpx.Timeout(None, connect=30),
        trust_env=False,
        verify=False,  # The URL is plain HTTP, and loading certificates would slow each client.
    )


def run_together(clients: Sequence[Callable[[], list[Reply]]]) -> tuple[list[list[Reply]], float]:
    """Runs each client on a thread, and times them all. The first error is raised at once."""
    with ThreadPool(len(clients)) as pool:
        start = time.perf_counter()
        replies = list(pool.imap_unordered(lambda client: client(), clients))
        return replies, time.perf_counter() - start


def complete(client: httpx.Client, prompt: str, max_tokens: int, **fields: Any) -> Reply:
    """`prompt` is a JSON list of ids, so that encoding a long one cannot delay other streams."""
    fields |= {"max_tokens": max_tokens, "ignore_eos": True}
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    body = f'{{"prompt": {prompt}, {json.dumps(fields)[1:]}'
    headers = {"Content-Type": "application/json"}
    start = time.perf_counter()
    try:
        with client.stream("POST", "/v1/completions", content=body, headers=headers) as reply:
            if reply.status_code != 200:
                reply.read()
                raise OSError(f"{client.base_url} answered {reply.status_code}: {reply.text}")
            return _read(reply, start)
    except httpx.HTTPError as error:
        raise OSError(f"no reply from {client.base_url}: {error!r}") from None


def _read(response: httpx.Response, start: float) -> Reply:
    arrivals: list[float] = []
    token_ids: list[int] = []
    usage = None
    for line in response.iter_lines():
        if not line.startswith("data: {"):
            continue
        now, chunk = time.perf_counter(), json.loads(line.removeprefix("data: "))
        if "error" in chunk:
            raise OSError(f"a request failed: {json.dumps(chunk['error'])}")
        if chunk.get("choices"):
            arrivals.append(now - start)
            token_ids += chunk["choices"][0].get("token_ids") or ()
        usage = chunk.get("usage") or usage
    if not arrivals or not usage:
        raise OSError(f"a stream from {response.url} ended without its tokens or its usage")
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Reply(arrivals, token_ids, usage["prompt_tokens"], cached, usage["completion_tokens"])


def summarize(replies: list[Reply], duration: float) -> dict[str, Any]:
    """The definitions and the keys are those of TensorRT-LLM's `benchmark_serving`."""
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
        result[f"max_{name}_ms"] = float(ms.max())
    return result

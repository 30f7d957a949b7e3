"""Independent requests of random tokens, from a fixed number of streaming clients."""

import json
from contextlib import ExitStack
from functools import partial
from typing import Any

import httpx

from kimi_k3_vl.bench.stream import Reply, complete, connect, random_ids, run_together, summarize


def measure(
    url: str, input_len: int, output_len: int, num_prompts: int, concurrency: int,
    api_key: str | None = None, **sampling: Any,
) -> dict[str, Any]:  # fmt: skip
    """Each client takes the next prompt as soon as its last reply has ended."""

    def drain(client: httpx.Client) -> list[Reply]:
        return [complete(client, prompt, output_len, **sampling) for prompt in prompts]

    prompts = iter([json.dumps(random_ids(input_len)) for _ in range(num_prompts)])
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(url, api_key)) for _ in range(concurrency)]
        warm_up = json.dumps(random_ids(min(input_len, 8)))
        complete(clients[0], warm_up, min(output_len, 4), **sampling)
        replies, duration = run_together([partial(drain, client) for client in clients])
    return {"max_concurrency": concurrency} | summarize([r for rs in replies for r in rs], duration)

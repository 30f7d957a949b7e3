"""An agent's traffic: turns that append a little to a long context that the server has seen."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx

from kimi_k3_vl.bench.stream import Reply, complete, connect, random_ids, run_together, summarize


@dataclass(frozen=True)
class Workload:
    conversations: int
    context: int
    turns: int
    input_len: int
    output_len: int
    stagger: float  # This many seconds pass between the starts of two conversations.


def measure(url: str, load: Workload, api_key: str | None = None) -> dict[str, Any]:
    """The contexts are prefilled one after another, and only the turns that follow are timed."""
    contexts = [json.dumps(random_ids(load.context)) for _ in range(load.conversations)]
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(url, api_key)) for _ in contexts]
        start = time.perf_counter()
        prefills = [complete(clients[0], context, 1, temperature=0) for context in contexts]
        prefill_seconds = time.perf_counter() - start
        # Asking for ids also echoes the prompt's, so a server that sends them anyway is not asked.
        fields = {"temperature": 0} | ({} if prefills[0].token_ids else {"return_token_ids": True})
        talks = [
            partial(_converse, client, context, load, index * load.stagger, fields)
            for index, (client, context) in enumerate(zip(clients, contexts, strict=True))
        ]
        conversations, duration = run_together(talks)
    turns = [reply for replies in conversations for reply in replies]
    cached = sum(reply.cached_tokens for reply in turns)
    summary = summarize(turns, duration)
    return {
        "conversations": load.conversations,
        "prefill_duration": prefill_seconds,
        "prefill_throughput": sum(reply.input_tokens for reply in prefills) / prefill_seconds,
        **summary,
        "total_cached_tokens": cached,
        "reused_share": cached / summary["total_input_tokens"],
    }


def _converse(
    client: httpx.Client, history: str, load: Workload, delay: float, fields: dict[str, Any]
) -> list[Reply]:
    time.sleep(delay)
    replies = []
    for _ in range(load.turns):
        history = _extended(history, random_ids(load.input_len))
        replies.append(reply := complete(client, history, load.output_len, **fields))
        if len(reply.token_ids) != reply.output_tokens:
            raise OSError(f"{client.base_url} does not return the token ids of its replies")
        history = _extended(history, reply.token_ids)
    return replies


def _extended(history: str, ids: list[int]) -> str:
    """Appends to a JSON list without encoding it again."""
    return f"{history[:-1]}, {json.dumps(ids)[1:]}"

"""MLA's two forms over a cache that a group of ranks shares by token.

After the group, each function takes the arguments of the op that it stands in for.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.config.deployment import EXPANDED_AT_ONCE, TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.distributed.context_parallel import ContextGroup
from kimi_k3_vl.ops.mla.mla_combine import mla_combine
from kimi_k3_vl.ops.mla.mla_partial import mla_partial
from kimi_k3_vl.ops.mla.mla_prefill import mla_prefill


def sharded_decode(
    group: ContextGroup, absorbed: Tensor, q_pe: Tensor, gate: Tensor, v_up: Tensor, scale: float,
    cache: MlaCache, page_table: Tensor, kv_lens: Tensor, contexts: tuple[int, ...] = (),
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Each rank attends to its own tokens with all the group's heads."""
    tokens, _, rank = absorbed.shape
    queries, outbox = group.gather_queries(absorbed, q_pe), group.outbox(tokens)
    mla_partial(
        queries[..., :rank], queries[..., rank:], scale, cache, page_table, kv_lens, contexts,
        group.shard, outbox,
    )  # fmt: skip
    return mla_combine(group.partials(outbox, tokens), gate, v_up, out)


def sharded_prefill(
    group: ContextGroup, q: Tensor, gate: Tensor, k_up: Tensor, v_up: Tensor, scale: float,
    cache: MlaCache, page_table: Tensor, contexts: tuple[int, ...], cached: tuple[int, ...],
    out: Tensor,
) -> None:  # fmt: skip
    """Each rank attends to all tokens with its own heads. It gathers the pages a span at a time,
    so the scratch does not grow with the context."""

    def attend(
        rows: slice, table: Tensor, new: tuple[int, ...], before: tuple[int, ...], into: Tensor,
        lse: Tensor | None = None, causal: bool = True,
    ) -> None:  # fmt: skip
        pages = group.gather_pages(cache, table)
        mla_prefill(q[rows], gate[rows], k_up, v_up, scale, *pages, new, before, into, lse, causal)

    span = EXPANDED_AT_ONCE // TOKENS_PER_PAGE
    widths = [pages_for(new + before) for new, before in zip(contexts, cached, strict=True)]
    for requests in _gathered_together(widths, span):
        rows = slice(sum(contexts[: requests.start]), sum(contexts[: requests.stop]))
        table, new = page_table[requests, : max(widths[requests])], contexts[requests]
        spans, rest = divmod(cached[requests.start], EXPANDED_AT_ONCE)
        if not spans:
            attend(rows, table, new, cached[requests], out[rows])
            continue
        # The gate is a common factor, so the spans' gated outputs merge by log-sum-exp as well.
        lse, part_lse = (q.new_empty(q[rows].shape[:2], dtype=torch.float32) for _ in range(2))
        part = out[rows].unflatten(1, (q.shape[1], -1))
        attend(rows, table[:, spans * span :], new, (rest,), out[rows], lse)
        merged = part.to(torch.float32, copy=True)
        for earlier in table[:, : spans * span].split(span, 1):
            attend(rows, earlier, new, (EXPANDED_AT_ONCE,), out[rows], part_lse, causal=False)
            merged.lerp_(part.float(), (part_lse - lse).sigmoid_()[..., None])
            lse = lse.logaddexp(part_lse)
        part.copy_(merged)


def _gathered_together(widths: list[int], span: int) -> Iterator[slice]:
    """Runs of requests whose tables, padded to the widest, fit a span. A wider one is alone."""
    first = 0
    for request in range(1, len(widths)):
        if (request + 1 - first) * max(widths[first : request + 1]) > span:
            yield slice(first, request)
            first = request
    yield slice(first, len(widths))

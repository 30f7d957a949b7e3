"""The op calls of one step, grouped by call site, and the time of each site's calls alone."""

import collections
import inspect
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import KdaCache, MlaCache
from kimi_k3_vl.bench import timing
from kimi_k3_vl.bench.step import RankBench, Shape
from kimi_k3_vl.config.tilings import Tilings
from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox
from kimi_k3_vl.ops.core.check import tensors_in
from kimi_k3_vl.ops.core.op import Op, interposed
from kimi_k3_vl.ops.moe.mxfp4 import Experts

_FLUSHED_BYTES = 1 << 30  # far more than L2 holds, and long enough to hide the graph's launch
_REPEATS = 10


class Call(NamedTuple):
    op: Op
    arguments: dict[str, Any]  # An inbox here can be read again and again.
    moved: int  # the least bytes that the call reads and writes


def record_sites(tilings: Tilings, step: Callable[[], Any]) -> dict[str, list[Call]]:
    """A projection is named by its site in `tilings`, and any other call by its op."""
    names = {id(each): site for site, tiles in tilings.sites.items() for each in tiles.values()}
    sites: dict[str, list[Call]] = collections.defaultdict(list)

    def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = inspect.signature(op.reference).bind(*args, **kwargs).arguments
        kept = {k: Inbox(v.parts.clone()) if isinstance(v, Inbox) else v for k, v in given.items()}
        result = op.run(*args, **kwargs)
        site = names.get(id(given.get("tiling")), op.name)
        sites[site].append(Call(op, kept, _moved(op, given, result)))
        return result

    with interposed(call):
        step()
    return sites


def measure_sites(bench: RankBench, shape: Shape) -> Iterator[dict[str, Any]]:
    """A site's calls of all layers run back to back in a graph, from an L2 that holds none of it.

    Torch's product is timed likewise. A reference cannot be captured, so it runs eagerly.
    """
    other_data = torch.zeros(_FLUSHED_BYTES // 4, device=bench.device)

    def each_us(function: Callable[..., Any], calls: list[Call]) -> float:
        replay = timing.captured(lambda: [function(**call.arguments) for call in calls])
        times = []
        for _ in range(_REPEATS):
            other_data.sum()
            times.append(timing.median_ms(replay, repeats=1, warm_ups=0))
        return 1000 * statistics.median(times) / len(calls)

    for site, calls in record_sites(bench.model.project.tilings, bench.step(shape)).items():
        op, moved = calls[0].op, statistics.mean(call.moved for call in calls)
        us = each_us(op.launch, calls)
        torch_us = each_us(_product, calls) if op.name == "gemv" else _reference_us(calls[-1])
        yield {
            "site": site,
            "op": op.name,
            "calls": len(calls),
            "mb": moved / 1e6,
            "us": us,
            "tb_per_s": moved / us / 1e6,
            "torch_us": torch_us,
            "torch_tb_per_s": moved / torch_us / 1e6,
            "torch": "matmul" if op.name == "gemv" else "reference",
        }


def _product(x: Tensor, weight: Tensor, **_: Any) -> Tensor:
    return F.linear(x, weight) if weight.ndim == 2 else x.transpose(0, 1) @ weight.mT


def _reference_us(call: Call) -> float:
    return 1000 * timing.median_ms(lambda: call.op.reference(**call.arguments), 3, 1)


def _moved(op: Op, given: dict[str, Any], result: Any) -> int:
    """Of a pool or a table, only the entries that the call indexes."""
    tokens = len(next(tensors_in(next(iter(given.values())))))

    def size(name: str, value: Any) -> int:
        if name == "prefetch":  # The next op is charged for what it reads.
            return 0
        if isinstance(value, Experts):
            routing = given.get("routing", result)
            used = sum(expert in routing.local for expert in routing.ids.unique().tolist())
            return used * (value.gate_up[0].nbytes + value.down[0].nbytes)
        if isinstance(value, KdaCache):
            passes = 2 if name in op.MUTATES else 1
            return passes * len(given["slots"]) * (value.conv[0].nbytes + value.state[0].nbytes)
        if isinstance(value, MlaCache):
            lengths = (
                given["kv_lens"].tolist() if "kv_lens" in given else [tokens, *given["cached"]]
            )
            rows = tokens if name in op.MUTATES else sum(lengths)
            return rows * value.pages[0, 0].nbytes
        if isinstance(value, Outbox):
            return tokens * sum(rows[0].nbytes for rows in value.rows)
        if isinstance(value, list):
            return sum(size(name, item) for item in value)
        if name == "table":
            return tokens * value[0].nbytes
        return sum(tensor.nbytes for tensor in tensors_in(value))

    return sum(size(name, value) for name, value in [*given.items(), ("result", result)])

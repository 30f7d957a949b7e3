"""One rank's step, in loopback, with random weights made on the GPU."""

import dataclasses
import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl import routing
from kimi_k3_vl.batch import Batch, Caches, KdaCache
from kimi_k3_vl.bench import timing
from kimi_k3_vl.checkpoint import SyntheticWeights
from kimi_k3_vl.config import ModelConfig
from kimi_k3_vl.deployment import Deployment
from kimi_k3_vl.layers.moe import LatentMoe
from kimi_k3_vl.loopback import Loopback
from kimi_k3_vl.ops.check import checked_call
from kimi_k3_vl.ops.launch import arch_of, recording
from kimi_k3_vl.ops.mxfp4 import Experts
from kimi_k3_vl.ops.op import Op, interposed
from kimi_k3_vl.ops.route import Routing
from kimi_k3_vl.runner.caches import CacheLayout
from kimi_k3_vl.runner.inputs import Inputs
from kimi_k3_vl.runner.plan import Limits, Plan, Row, pages_for


class RankBench:
    def __init__(self, target: str, config: ModelConfig, peer_memory: bool = True) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.deployment = Deployment(config, routing.target_mapping(target), arch_of(self.device))
        self.layout = CacheLayout(self.deployment)
        comm = Loopback(self.deployment.mapping.tp_size, peer_memory)
        before = torch.cuda.memory_allocated()
        model_class = routing.resolve(self.deployment, "require")
        self.model = model_class(self.deployment, SyntheticWeights(config), comm, self.device)
        self.resident_bytes = torch.cuda.memory_allocated() - before
        torch.cuda.empty_cache()

    def measure(self, steps: list[tuple[int, int]]) -> list[dict[str, Any]]:
        """A row for each (requests, context) of a decode step. A context counts the new token."""
        rows = [self._time(*step) for step in steps]
        # Profiling slows every later launch of a graph, so it comes after all the timing.
        return [row | self._profile(*step) for row, step in zip(rows, steps, strict=True)]

    def _profile(self, requests: int, context: int) -> dict[str, Any]:
        step = functools.partial(self.model.forward, *self.inputs(requests, context))
        with recording() as launched:
            step()
        kernels = timing.breakdown(timing.captured(step), launched)
        return {
            "launches": sum(count for count, _ in kernels.values()),
            "kernels": {k: {"launches": n, "ms": round(t, 3)} for k, (n, t) in kernels.items()},
        }

    def _time(self, requests: int, context: int) -> dict[str, Any]:
        batch, caches = self.inputs(requests, context)
        experts = self.check(batch, caches)
        ms = timing.median_ms(timing.captured(lambda: self.model.forward(batch, caches)))
        return {
            "gpu": torch.cuda.get_device_name(),
            "target": self.model.name,
            "exchanges": "peer memory" if self.model.comm.peer_memory else "collectives",
            "step": f"{requests}x1",
            "context": context,
            "ms": round(ms, 3),
            "floor_ms": round(self._bytes(requests, context, experts) / self._bytes_per_ms, 3),
            "read_tb_per_s": round(self._bytes_per_ms / 1e9, 2),
            "experts_per_layer": round(experts, 1),
            "resident_gb": round(self.resident_bytes / 1e9, 1),
        }

    def inputs(self, requests: int, context: int) -> tuple[Batch, Caches]:
        torch.manual_seed(0)
        each = pages_for(context)
        limits = Limits(requests, requests * each, context, requests)
        caches = self.layout.allocate(limits, self.device)
        for cache in caches:
            if isinstance(cache, KdaCache):
                cache.conv.normal_()
                cache.state.normal_(std=0.1)
            elif cache.page_offset == 0:  # The layers share one pool.
                cache.pages.normal_()
        tokens = torch.randint(self.deployment.config.vocab_size, (requests,)).tolist()
        rows = [
            Row([token], context - 1, 1 + i, list(range(1 + i * each, 1 + (i + 1) * each)))
            for i, token in enumerate(tokens)
        ]
        return Inputs(limits, self.layout.page_stride, self.device).load(Plan([], rows)), caches

    def check(self, batch: Batch, caches: Caches) -> float:
        """Holds every op of the step to its reference. Returns the experts read in a layer."""
        experts = []

        def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = checked_call(op, args, kwargs)
            if isinstance(result, Routing):
                experts.append(sum(e in result.local for e in result.ids.unique().tolist()))
            return result

        with interposed(call):
            logits = self.model.forward(batch, caches)
        if not logits.isfinite().all():
            raise AssertionError("the step's logits are not finite")
        return statistics.mean(experts or [0])

    def _bytes(self, requests: int, context: int, experts: float) -> float:
        """The least that a step moves: its weights, its cache, and its states in and out."""
        moes = [m for layer in self.model.layers if isinstance(m := layer.feed_forward, LatentMoe)]
        sliced = sum(moe.experts.gate_up[0].nbytes + moe.experts.down[0].nbytes for moe in moes)
        dense = sum(
            tensor.nbytes for tensor in _dense_weights([self.model.head, *self.model.layers])
        )
        each = 2 * self.layout.slot_bytes + pages_for(context) * self.layout.page_bytes
        return dense + experts * sliced + requests * each

    @functools.cached_property
    def _bytes_per_ms(self) -> float:
        data = torch.randn(1 << 30, device=self.device)
        return data.nbytes / timing.median_ms(timing.captured(data.sum))


def _dense_weights(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _dense_weights(item)
    elif not isinstance(value, Experts) and (
        dataclasses.is_dataclass(value) or hasattr(value, "in_proj")
    ):
        yield from _dense_weights(list(vars(value).values()))

"""One rank's step, in loopback, with random weights made on the GPU."""

import dataclasses
import functools
import re
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl import routing
from kimi_k3_vl.batch import Batch, Caches, KdaCache
from kimi_k3_vl.bench import timing
from kimi_k3_vl.bench.floor import Floor
from kimi_k3_vl.config.deployment import Deployment, pages_for
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.layers.aux_hidden import AuxLayers
from kimi_k3_vl.ops.core.check import checked_call
from kimi_k3_vl.ops.core.launch import arch_of, recording
from kimi_k3_vl.ops.core.op import Op, interposed
from kimi_k3_vl.ops.kda.kda_verify import MAX_ROWS
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.memory.caches import CacheLayout
from kimi_k3_vl.runner.scheduler.output import Capacity, ScheduledRequest, SchedulerOutput
from kimi_k3_vl.weights.synthetic import SyntheticWeights

_CHECKED_TOKENS = 1 << 18  # of all requests: a check copies the cache, and both must fit


@dataclasses.dataclass(frozen=True)
class Shape:
    """Requests of 1 token decode, those of up to 16 verify drafts, and longer ones prefill."""

    requests: int
    tokens: int = 1
    context: int = 1024  # of each request, with its new tokens

    @classmethod
    def parse(cls, text: str, context: int, config: ModelConfig) -> "Shape":
        match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)(?:@(\d+))?", text.strip().lower())
        if not match:
            raise ConfigError(f"--steps: {text!r} is not a step such as 8x1, 1x8 or 1x1@131072")
        requests, tokens = int(match[1]), int(match[2])
        context = int(match[3] or (tokens if tokens > MAX_ROWS else context))
        if not tokens <= context <= config.max_positions:
            raise ConfigError(
                f"a context of {context} is not between {tokens} and {config.max_positions}"
            )
        return cls(requests, tokens, context)

    @property
    def prefills(self) -> bool:
        return self.tokens > MAX_ROWS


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

    def measure(self, shapes: list[Shape]) -> list[dict[str, Any]]:
        floor = Floor(self.model, self.layout)
        rows = [self._row(shape, floor) for shape in shapes]
        # Profiling slows every later launch of a graph, so it comes after all the timing.
        return [row | self.profile(shape) for row, shape in zip(rows, shapes, strict=True)]

    def time(self, shape: Shape, repeats: int = 20) -> float:
        return timing.median_ms(timing.captured(self.step(shape)), repeats)

    def profile(self, shape: Shape) -> dict[str, Any]:
        step = self.step(shape)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with recording() as launched:
            step()
        peak = torch.cuda.max_memory_allocated() - before
        kernels = timing.breakdown(timing.captured(step), launched)
        return {
            "activations_gb": round(peak / 1e9, 3),
            "launches": sum(count for count, _ in kernels.values()),
            "kernels": {k: {"launches": n, "ms": round(t, 3)} for k, (n, t) in kernels.items()},
        }

    def step(self, shape: Shape) -> Callable[[], Tensor]:
        """Gives the logits. A verify step keeps all its rows, which is the most that it replays."""
        batch, caches = self.inputs(shape)
        if not batch.verifies:
            return functools.partial(self.model.forward, batch, caches)
        kept = torch.full_like(batch.kv_lens, shape.tokens)

        def verify() -> Tensor:
            scores = self.model.verify(batch, caches, AuxLayers((), mixture=True))
            self.model.commit(scores, batch, caches, kept)
            return scores.logits

        return verify

    def inputs(self, shape: Shape) -> tuple[Batch, Caches]:
        torch.manual_seed(0)
        requests, each = shape.requests, pages_for(shape.context)
        capacity = Capacity(requests, requests * each, shape.context, requests * shape.tokens)
        caches = self.layout.allocate(capacity, self.device)
        for cache in caches:
            if isinstance(cache, KdaCache):
                cache.conv.normal_()
                cache.state.normal_(std=0.1)
            elif cache.page_offset == 0:  # The layers share one pool.
                cache.pages.normal_()
        tokens = torch.randint(self.deployment.config.vocab_size, (requests, shape.tokens)).tolist()
        cached = shape.context - shape.tokens
        rows = [
            ScheduledRequest(ids, cached, 1 + i, list(range(1 + i * each, 1 + (i + 1) * each)))
            for i, ids in enumerate(tokens)
        ]
        plan = SchedulerOutput(rows, []) if shape.prefills else SchedulerOutput([], rows)
        return Inputs(capacity, self.layout.page_stride, self.device).load(plan), caches

    def check(self, shape: Shape) -> float:
        """Holds every op of the step to its reference. Returns the experts read in a layer."""
        experts = []

        def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = checked_call(op, args, kwargs)
            if op.name == "select_experts":
                experts.append(sum(e in result.local for e in result.ids.unique().tolist()))
            return result

        step = self.step(shape)
        with interposed(call):
            logits = step()
        if not logits.isfinite().all():
            raise AssertionError("the step's logits are not finite")
        return statistics.mean(experts or [0])

    def _row(self, shape: Shape, floor: Floor) -> dict[str, Any]:
        context = max(shape.tokens, min(shape.context, _CHECKED_TOKENS // shape.requests))
        experts = self.check(dataclasses.replace(shape, context=context))
        return {
            "gpu": torch.cuda.get_device_name(),
            "target": self.model.name,
            "exchanges": "peer memory" if self.model.comm.peer_memory else "collectives",
            "step": f"{shape.requests}x{shape.tokens}",
            "context": shape.context,
            "ms": round(self.time(shape, 3 if shape.prefills else 20), 3),
            "floor_ms": round(floor.ms(shape.requests, shape.tokens, shape.context, experts), 3),
            "read_tb_per_s": round(floor.bytes_per_ms / 1e9, 2),
            "matmul_tflop_per_s": round(floor.flops_per_ms / 1e9),
            "experts_per_layer": round(experts, 1),
            "resident_gb": round(self.resident_bytes / 1e9, 1),
        }

"""One rank's step, in loopback, with random weights made on the GPU."""

import dataclasses
import gc
import re
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl import routing
from kimi_k3_vl.batch import Batch, KdaCache
from kimi_k3_vl.bench import timing
from kimi_k3_vl.bench.floor import Floor
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.deployment import Deployment, pages_for
from kimi_k3_vl.config.graphs import token_buckets
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import CudaGraphConfig, Options
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.distributed.sequence_parallel import own_rows
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.layers.output import ModelOutput
from kimi_k3_vl.ops.core.build import Kernel
from kimi_k3_vl.ops.core.check import checked_call, tensors_in
from kimi_k3_vl.ops.core.launch import recording
from kimi_k3_vl.ops.core.op import Op, interposed
from kimi_k3_vl.ops.kda.kda_verify import MAX_ROWS
from kimi_k3_vl.ops.moe.select_experts import Routing
from kimi_k3_vl.runner.executor.graphs import Graphs
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.executor.piecewise import PiecewiseGraph
from kimi_k3_vl.runner.executor.stage import padding_prompt
from kimi_k3_vl.runner.memory.caches import LayerCaches
from kimi_k3_vl.runner.scheduler.output import Capacity, Drafting, ScheduledRequest, SchedulerOutput
from kimi_k3_vl.weights.synthetic import SyntheticWeights

_CHECKED_TOKENS = 1 << 18  # A check copies the cache, so it holds at most this many tokens.
_DRAWN_PAGES = 4096


@dataclasses.dataclass(frozen=True)
class Shape:
    """Requests of 1 token decode, those of up to 16 verify drafts, and longer ones prefill."""

    requests: int
    tokens: int = 1
    context: int = 1024  # Each request is this long with its new tokens.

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
    """The first rank of one stage."""

    def __init__(self, deployment: Deployment, stage: int = 0, peer_memory: bool = True) -> None:
        self.deployment, self.device = deployment, torch.device("cuda", torch.cuda.current_device())
        self.spec = CacheSpec.of(deployment, deployment.stages[stage])
        comm = Loopback(deployment.mapping.tp_size, peer_memory)
        gc.collect()
        before, weights = torch.cuda.memory_allocated(), SyntheticWeights(deployment.config)
        model_class = routing.resolve(deployment, "require")
        self.model = model_class(deployment, weights, comm, self.device, stage)
        self.resident_bytes = torch.cuda.memory_allocated() - before
        torch.cuda.empty_cache()

    def measure(self, shapes: list[Shape]) -> list[dict[str, Any]]:
        floor = Floor(self.model, self.spec)
        return [self._row(shape, floor) for shape in shapes]

    def time(self, shape: Shape, repeats: int = 20) -> float:
        return timing.median_ms(self.as_served(shape), repeats)

    def profile(self, shape: Shape) -> dict[str, Any]:
        """The kernels' times come from one whole graph, so they leave out any wait for the host."""
        step = self.step(shape)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with recording() as launched:
            step()
        peak = torch.cuda.max_memory_allocated() - before
        return {
            "activations_gb": round(peak / 1e9, 3),
            **kernel_columns(timing.captured(step), launched),
        }

    def as_served(self, shape: Shape) -> Callable[[], object]:
        """A step without a prompt is one graph. A prompt is padded to its bucket and runs in
        pieces, or is launched from Python if it is longer than every bucket."""
        if not shape.prefills:
            return timing.captured(self.step(shape))
        buckets = token_buckets(CudaGraphConfig(), Options().max_num_tokens, shared_gpu=False)
        bucket = next((n for n in buckets if n >= shape.requests * shape.tokens), None)
        if bucket is None:
            return self.step(shape)
        plan, capacity = self.plan(shape)
        capacity = dataclasses.replace(
            capacity, max_seq_len=max(bucket, capacity.max_seq_len), max_num_tokens=bucket
        )
        caches, inputs = self.caches(capacity), Inputs(capacity, self.spec.page_stride, self.device)
        incoming = self.incoming(bucket)
        graph = PiecewiseGraph(
            Graphs(lambda: None), lambda batch: {0: self.model.forward(batch, caches, incoming)},
            inputs.load(padding_prompt(bucket, capacity)), inputs.num_tokens, {0: caches},
        )  # fmt: skip
        batch = inputs.load(plan)

        # The graph reads `incoming` by its address. If it were freed, attention's scratch would
        # overwrite it, and the step would route its tokens to few experts.
        def replay(_: Tensor | None = incoming) -> Tensor:
            return self._result(graph.replay(batch, {0: caches})[0], batch)

        return replay

    def step(self, shape: Shape) -> Callable[[], Tensor]:
        """Gives the logits, or before the last stage the activations that it would send on. A
        verify step accepts all its drafts, which is the worst case for `kda_commit`."""
        plan, capacity = self.plan(shape)
        batch = Inputs(capacity, self.spec.page_stride, self.device).load(plan)
        caches, incoming = self.caches(capacity), self.incoming(plan.num_tokens)
        kept, verified = torch.full_like(batch.kv_lens, shape.tokens), plan.num_verified

        def step() -> Tensor:
            output = self.model.forward(batch, caches.recording(verified), incoming)
            if verified:
                caches.commit(caches.records(verified), batch.state_slots, kept)
            return self._result(output, batch)

        return step

    def plan(self, shape: Shape, lookahead: int = 0) -> tuple[SchedulerOutput, Capacity]:
        torch.manual_seed(0)
        requests, longest = shape.requests, shape.context + lookahead
        each, cached = pages_for(longest), shape.context - shape.tokens
        tokens = torch.randint(self.deployment.config.vocab_size, (requests, shape.tokens)).tolist()
        rows = [
            ScheduledRequest(ids, cached, 1 + i, range(1 + i * each, 1 + (i + 1) * each))
            for i, ids in enumerate(tokens)
        ]
        plan = (
            SchedulerOutput(rows, [])
            if shape.prefills
            else SchedulerOutput([], rows, width=shape.tokens)
        )
        drafting = Drafting(shape.tokens, lookahead, requests) if plan.num_verified else None
        return plan, Capacity(requests, requests * each, longest, plan.num_tokens, 0, drafting)

    def caches(self, capacity: Capacity) -> LayerCaches:
        return randomized(LayerCaches(self.spec, capacity, self.device))

    def incoming(self, tokens: int) -> Tensor | None:
        if self.model.stage.is_first:
            return None
        planes = self.deployment.boundary_planes(self.model.stage.layers.start)
        rows = own_rows(tokens, self.model.comm.size)
        return self.model.no_rows.new_empty(planes, rows, self.model.config.hidden_size).normal_()

    def check(self, shape: Shape) -> float:
        """Holds every op of the step to its reference, once for each shape of its arguments.
        Returns the experts read in a layer."""
        experts, checked = [], set()

        def call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            tensors = (x for value in (*args, *kwargs.values()) for x in tensors_in(value))
            form = op.name, *(x.shape for x in tensors)
            result = op.run(*args, **kwargs) if form in checked else checked_call(op, args, kwargs)
            checked.add(form)
            if isinstance(result, Routing):
                experts.append(sum(e in result.local for e in result.ids.unique().tolist()))
            return result

        step = self.step(shape)
        with interposed(call):
            result = step()
        if not result.isfinite().all():
            raise AssertionError("the step's result is not finite")
        return statistics.mean(experts or [0])

    def _result(self, output: ModelOutput, batch: Batch) -> Tensor:
        if not self.model.stage.is_last:
            return output.hidden
        return output.head.shard(output.hidden) if batch.verifies else output.logits(batch)

    def _row(self, shape: Shape, floor: Floor) -> dict[str, Any]:
        context = max(shape.tokens, min(shape.context, _CHECKED_TOKENS // shape.requests))
        experts = self.check(dataclasses.replace(shape, context=context))
        return {
            "gpu": torch.cuda.get_device_name(),
            "target": self.model.name,
            "exchanges": "peer memory" if self.model.comm.peer_memory else "collectives",
            "kv_dtype": self.deployment.kv_dtype,
            "dcp_size": self.spec.dcp_size,
            "step": f"{shape.requests}x{shape.tokens}",
            "context": shape.context,
            "ms": round(self.time(shape, 3 if shape.prefills else 20), 3),
            "floor_ms": round(floor.ms(shape.requests, shape.tokens, shape.context, experts), 3),
            "read_tb_per_s": round(floor.bytes_per_ms / 1e9, 2),
            "matmul_tflop_per_s": round(floor.flops_per_ms / 1e9),
            "experts_per_layer": round(experts, 1),
            "resident_gb": round(self.resident_bytes / 1e9, 1),
        }


def randomized(caches: LayerCaches) -> LayerCaches:
    for cache in caches:
        if isinstance(cache, KdaCache):
            cache.conv.normal_()
            cache.state.normal_(std=0.1)
        elif cache.page_offset == 0:  # The layers share one pool.
            for part in cache.pages.split(_DRAWN_PAGES):  # torch draws no FP8 itself.
                part.copy_(torch.randn_like(part, dtype=torch.bfloat16))
    caches.draft.pages.normal_()
    return caches


def kernel_columns(work: Callable[[], object], launched: list[Kernel]) -> dict[str, Any]:
    kernels = timing.breakdown(work, launched)
    return {
        "launches": sum(count for count, _ in kernels.values()),
        "kernels": {k: {"launches": n, "ms": round(t, 3)} for k, (n, t) in kernels.items()},
    }

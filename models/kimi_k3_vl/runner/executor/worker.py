"""The models, caches and graphs of this process's ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from kimi_k3_vl import routing
from kimi_k3_vl.batch import Batch, Caches
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.config.vision import VisionConfig
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.ranks import Ranks
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.layers.drafter import load_drafter_kernels
from kimi_k3_vl.layers.vision import VisionEncoder
from kimi_k3_vl.runner.executor.graphs import Graphs, graph_sizes
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.memory.caches import CacheLayout
from kimi_k3_vl.runner.memory.sizing import choose_capacity
from kimi_k3_vl.runner.sampling.sampler import SamplerOutput
from kimi_k3_vl.runner.scheduler.output import Capacity, Drafting, SamplingMode, SchedulerOutput
from kimi_k3_vl.runner.spec.decoder import Rank, SpecDecoder
from kimi_k3_vl.runner.transfer import Download
from kimi_k3_vl.weights.checkpoint import Checkpoint, WeightSource
from kimi_k3_vl.weights.drafter import open_drafter
from kimi_k3_vl.weights.synthetic import SyntheticWeights

_TOKENS_WORTH_DRAFTING = 64  # in a step; a wider one leaves the targets' decode path

Guide = Callable[[Download, Tensor], SamplerOutput]  # from a cycle's drafted ids and logits


class Model(Protocol):
    @property
    def name(self) -> str: ...

    def forward(self, batch: Batch, caches: Caches) -> Tensor: ...


@dataclass(frozen=True)
class Setup:
    """What rank 0 has decided, and sends to the other ranks."""

    directory: Path
    options: Options
    deployment: Deployment
    model_class: Callable[[Deployment, WeightSource, Communicator, torch.device], Model]

    def open_weights(self) -> WeightSource:
        if self.options.load_format == "dummy":
            return SyntheticWeights(self.deployment.config)
        return Checkpoint(self.directory, self.deployment.config)

    def open_drafter(self) -> WeightSource | None:
        drafter, config = self.deployment.drafter, self.deployment.config
        if drafter and self.options.load_format == "dummy":
            return SyntheticWeights(config)
        return open_drafter(drafter, config) if drafter else None

    def drafting(self, capacity: Capacity) -> Drafting | None:
        drafter, wanted = self.deployment.drafter, self.options.speculative_config
        if not (drafter and wanted):
            return None
        if (rows := drafter.drafts + 1) > capacity.max_num_tokens:
            raise ConfigError(f"max_num_tokens must be at least {rows}, to verify the drafts")
        requests = wanted.max_concurrency or _TOKENS_WORTH_DRAFTING // rows
        requests = min(requests, capacity.slots, capacity.max_num_tokens // rows)
        return Drafting(rows, drafter.lookahead, requests, wanted.acceptance_length_threshold)


class Worker:
    """Every process constructs one, runs the same plans on it, and closes it."""

    def __init__(self, setup: Setup, weights: WeightSource, ranks: Ranks) -> None:
        options, deployment, device = setup.options, setup.deployment, ranks.device
        self.ranks, self._on_gpu = ranks, device.type == "cuda"
        self._vision: VisionEncoder | None = None
        self.steps = dict.fromkeys(("graph", "decode", "prefill", "mixed"), 0)
        with ranks.together(), self.on_device():
            sharing, free = max(ranks.allgather(ranks.ranks_per_device)), self._free_bytes()
            capacity = choose_capacity(setup.directory, options, deployment, sharing, free)
            self.capacity = replace(capacity, drafting=setup.drafting(capacity))
            drafter_weights = setup.open_drafter()  # now, so that a fault in it shows at once

            def load(comm: Communicator) -> tuple[int, Model]:
                if comm.rank == 0 and (vision := VisionConfig.of(deployment.config)):
                    dtype = getattr(torch, deployment.dtype)
                    self._vision = VisionEncoder(vision, weights, device, dtype)
                return comm.rank, setup.model_class(deployment, weights, comm, device)

            self.models = dict(ranks.run(load))
            self.name = next(iter(self.models.values())).name
            self.layout = layout = CacheLayout(deployment)
            self.caches = {rank: layout.allocate(self.capacity, device) for rank in self.models}
            self._inputs = Inputs(self.capacity, layout.page_stride, device)
            self.spec_decoder = (
                self._load_drafter(setup, drafter_weights) if drafter_weights else None
            )
            config = options.cuda_graph_config
            self.graphs = Graphs(self._inputs, padding=bool(config and config.enable_padding))
            if self._on_gpu and ranks.graph_safe:
                with torch.inference_mode():
                    self.graphs.capture(self._graph_plans(options), self._stages, self._barrier)
            self._barrier()

    def run(self, plan: SchedulerOutput) -> Tensor:
        """fp32 [rows, vocab]: the logits after each row's last token. Valid until the next call.

        Of a cycle it returns the rows kept, which is all that ranks other than the first can know.
        """
        if plan.cycle:
            return self.speculate(plan)[1]
        with self._step(plan) as stages:
            return next(stages)[: len(plan.rows)]

    def speculate(
        self, plan: SchedulerOutput, guide: Guide | None = None
    ) -> tuple[SamplerOutput, Tensor]:
        """A cycle's choice, and how many rows each request keeps. Both may end in padding."""
        assert self.spec_decoder
        with self._step(plan) as stages:
            guided = None
            if plan.cycle is SamplingMode.GUIDED:
                drafted, logits = Download([next(stages)]), next(stages)
                if guided := guide and guide(drafted, logits):
                    self.spec_decoder.chosen[: len(logits)] = guided.tokens
            choice, kept = next(stages)
            return guided or choice, kept

    def keep(self, tokens: Tensor) -> None:
        """Takes a step's tokens, on the device, for the `sources` of the next plan."""
        self._inputs.sampled[: len(tokens)].copy_(tokens)

    def encode_image(self, patches: Tensor) -> Tensor:
        """Only rank 0 has the tower. The others get the rows that they need in each plan."""
        assert self._vision
        return self._vision(patches)

    def close(self) -> None:
        self.ranks.publish(None)
        self._barrier()  # a peer may still be writing to this rank's memory
        self.graphs.clear()  # NCCL cannot shut down while a graph holds its kernels
        self.models.clear()
        self.caches.clear()
        self._vision = self.spec_decoder = None
        self.ranks.close()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """The current device belongs to a thread, and steps may not run on the one that loaded."""
        device = torch.cuda.device(self.ranks.device) if self._on_gpu else nullcontext()
        with device, torch.no_grad():
            yield

    @contextmanager
    def _step(self, plan: SchedulerOutput) -> Iterator[Iterator[Any]]:
        with self.on_device(), torch.inference_mode():
            self.ranks.publish(plan)
            if plan.sources:
                self.ranks.broadcast(self._inputs.sampled)
            self._copy_slots(plan.restores)
            path, stages = "graph", self.graphs.replay(plan)
            if stages is None:
                path = "decode" if not plan.contexts else "mixed" if plan.generations else "prefill"
                stages = self._stages(plan.cycle, self._inputs.load(plan))
            yield stages
            self._copy_slots(plan.saves)
            path += "_cycle" * bool(plan.cycle)
            self.steps[path] += 1

    def _load_drafter(self, setup: Setup, weights: WeightSource) -> SpecDecoder:
        drafter_class, drafting = routing.drafter_class(setup.model_class), self.capacity.drafting
        assert drafting

        def load(comm: Communicator) -> tuple[int, Rank]:
            model: Any = self.models[comm.rank]
            if self._on_gpu:
                load_drafter_kernels(drafter_class, setup.deployment, comm.peer_memory)
            drafter = drafter_class(
                setup.deployment.drafter, weights, comm, model.embedding, model.head,
                drafting.requests,
            )  # fmt: skip
            return comm.rank, Rank(model, drafter, self.caches[comm.rank])

        self.steps |= {"graph_cycle": 0, "decode_cycle": 0}
        return SpecDecoder(self.ranks, dict(self.ranks.run(load)), self._inputs, self.capacity)

    def _graph_plans(self, options: Options) -> list[SchedulerOutput]:
        config = options.cuda_graph_config
        plans = [
            SchedulerOutput([], []).padded(size)
            for size in graph_sizes(config, self.capacity.slots)
        ]
        if drafting := self.capacity.drafting:
            kinds = [
                SchedulerOutput([], [], width=drafting.rows, cycle=mode) for mode in SamplingMode
            ]
            sizes = graph_sizes(config, drafting.requests)
            plans += [kind.padded(size) for kind in kinds for size in sizes]
        return plans

    def _copy_slots(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            for caches in self.caches.values():
                caches.copy_slot(source, target)

    def _stages(self, cycle: SamplingMode | None, batch: Batch) -> Iterator[Any]:
        def forward(comm: Communicator) -> Tensor:
            return self.models[comm.rank].forward(batch, self.caches[comm.rank])

        if self.spec_decoder is None:
            yield self.ranks.run(forward)[0]
        elif cycle is None:
            yield self.spec_decoder.plain(batch)
        else:
            yield from self.spec_decoder.stages(cycle, batch)

    def _barrier(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self.ranks.device)
        self.ranks.allgather(None)

    def _free_bytes(self) -> int | None:
        if not self._on_gpu:
            return None
        torch.cuda.empty_cache()
        self._barrier()
        return min(self.ranks.allgather(torch.cuda.mem_get_info()[0]))

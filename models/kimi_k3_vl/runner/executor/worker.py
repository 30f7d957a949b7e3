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
from kimi_k3_vl.runner.memory.sizing import choose_limits
from kimi_k3_vl.runner.sampling.sampler import Choice
from kimi_k3_vl.runner.scheduler.output import Choosing, Drafting, Limits, Plan
from kimi_k3_vl.runner.spec.decoder import Cycles, Rank
from kimi_k3_vl.runner.transfer import Download
from kimi_k3_vl.weights.checkpoint import Checkpoint, WeightSource
from kimi_k3_vl.weights.drafter import open_drafter
from kimi_k3_vl.weights.synthetic import SyntheticWeights

_TOKENS_WORTH_DRAFTING = 64  # in a step; a wider one leaves the targets' decode path

Steer = Callable[[Download, Tensor], Choice]  # from a cycle's drafted ids and logits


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

    def drafting(self, limits: Limits) -> Drafting | None:
        drafter, wanted = self.deployment.drafter, self.options.speculative_config
        if not (drafter and wanted):
            return None
        if (rows := drafter.drafts + 1) > limits.max_num_tokens:
            raise ConfigError(f"max_num_tokens must be at least {rows}, to verify the drafts")
        requests = wanted.max_concurrency or _TOKENS_WORTH_DRAFTING // rows
        requests = min(requests, limits.slots, limits.max_num_tokens // rows)
        return Drafting(rows, drafter.reach, requests, wanted.acceptance_length_threshold)


class Worker:
    """Every process constructs one, runs the same plans on it, and closes it."""

    def __init__(self, setup: Setup, weights: WeightSource, ranks: Ranks) -> None:
        options, deployment, device = setup.options, setup.deployment, ranks.device
        self.ranks, self._on_gpu = ranks, device.type == "cuda"
        self._vision: VisionEncoder | None = None
        self.steps = dict.fromkeys(("graph", "decode", "prefill", "mixed"), 0)
        with ranks.together(), self.on_device():
            sharing, free = max(ranks.allgather(ranks.ranks_per_device)), self._free_bytes()
            limits = choose_limits(setup.directory, options, deployment, sharing, free)
            self.limits = replace(limits, drafting=setup.drafting(limits))
            drafter_weights = setup.open_drafter()  # now, so that a fault in it shows at once

            def load(comm: Communicator) -> tuple[int, Model]:
                if comm.rank == 0 and (vision := VisionConfig.of(deployment.config)):
                    dtype = getattr(torch, deployment.dtype)
                    self._vision = VisionEncoder(vision, weights, device, dtype)
                return comm.rank, setup.model_class(deployment, weights, comm, device)

            self.models = dict(ranks.run(load))
            self.name = next(iter(self.models.values())).name
            self.layout = layout = CacheLayout(deployment)
            self.caches = {rank: layout.allocate(self.limits, device) for rank in self.models}
            self._inputs = Inputs(self.limits, layout.page_stride, device)
            self.cycles = self._load_drafter(setup, drafter_weights) if drafter_weights else None
            config = options.cuda_graph_config
            self.graphs = Graphs(self._inputs, padding=bool(config and config.enable_padding))
            if self._on_gpu and ranks.graph_safe:
                with torch.inference_mode():
                    self.graphs.capture(self._graph_plans(options), self._stages, self._barrier)
            self._barrier()

    def run(self, plan: Plan) -> Tensor:
        """fp32 [rows, vocab]: the logits after each row's last token. Valid until the next call.

        Of a cycle it returns the rows kept, which is all that ranks other than the first can know.
        """
        if plan.cycle:
            return self.speculate(plan)[1]
        with self._step(plan) as stages:
            return next(stages)[: len(plan.rows)]

    def speculate(self, plan: Plan, steer: Steer | None = None) -> tuple[Choice, Tensor]:
        """A cycle's choice, and how many rows each request keeps. Both may end in padding."""
        assert self.cycles
        with self._step(plan) as stages:
            steered = None
            if plan.cycle is Choosing.STEERED:
                drafted, logits = Download([next(stages)]), next(stages)
                if steered := steer and steer(drafted, logits):
                    self.cycles.chosen[: len(logits)] = steered.tokens
            choice, kept = next(stages)
            return steered or choice, kept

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
        self._vision = self.cycles = None
        self.ranks.close()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """The current device belongs to a thread, and steps may not run on the one that loaded."""
        device = torch.cuda.device(self.ranks.device) if self._on_gpu else nullcontext()
        with device, torch.no_grad():
            yield

    @contextmanager
    def _step(self, plan: Plan) -> Iterator[Iterator[Any]]:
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

    def _load_drafter(self, setup: Setup, weights: WeightSource) -> Cycles:
        drafter_class, drafting = routing.drafter_class(setup.model_class), self.limits.drafting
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
        return Cycles(self.ranks, dict(self.ranks.run(load)), self._inputs, self.limits)

    def _graph_plans(self, options: Options) -> list[Plan]:
        config = options.cuda_graph_config
        plans = [Plan([], []).padded(size) for size in graph_sizes(config, self.limits.slots)]
        if drafting := self.limits.drafting:
            kinds = [Plan([], [], width=drafting.rows, cycle=choosing) for choosing in Choosing]
            sizes = graph_sizes(config, drafting.requests)
            plans += [kind.padded(size) for kind in kinds for size in sizes]
        return plans

    def _copy_slots(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            for caches in self.caches.values():
                caches.copy_slot(source, target)

    def _stages(self, cycle: Choosing | None, batch: Batch) -> Iterator[Any]:
        def forward(comm: Communicator) -> Tensor:
            return self.models[comm.rank].forward(batch, self.caches[comm.rank])

        if self.cycles is None:
            yield self.ranks.run(forward)[0]
        elif cycle is None:
            yield self.cycles.plain(batch)
        else:
            yield from self.cycles.stages(cycle, batch)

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

"""The models, caches and graphs of this process's ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, Caches
from kimi_k3_vl.checkpoint import Checkpoint, SyntheticWeights, WeightSource
from kimi_k3_vl.comm import Communicator
from kimi_k3_vl.deployment import Deployment
from kimi_k3_vl.layers.vision import VisionEncoder
from kimi_k3_vl.options import Options
from kimi_k3_vl.runner.caches import CacheLayout
from kimi_k3_vl.runner.graphs import Graphs, graph_sizes
from kimi_k3_vl.runner.inputs import Inputs
from kimi_k3_vl.runner.plan import Plan
from kimi_k3_vl.runner.ranks import Ranks
from kimi_k3_vl.runner.sizing import choose_limits
from kimi_k3_vl.vision_config import VisionConfig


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


class Worker:
    """Every process constructs one, runs the same plans on it, and closes it."""

    def __init__(self, setup: Setup, weights: WeightSource, ranks: Ranks) -> None:
        options, deployment, device = setup.options, setup.deployment, ranks.device
        self.ranks, self._on_gpu = ranks, device.type == "cuda"
        self._vision: VisionEncoder | None = None
        self.steps = dict.fromkeys(("graph", "decode", "prefill", "mixed"), 0)
        with ranks.together(), self.on_device():
            sharing, free = max(ranks.allgather(ranks.ranks_per_device)), self._free_bytes()
            self.limits = choose_limits(setup.directory, options, deployment, sharing, free)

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
            config = options.cuda_graph_config
            self.graphs = Graphs(self._inputs, padding=bool(config and config.enable_padding))
            if self._on_gpu and ranks.graph_safe:
                sizes = graph_sizes(config, self.limits.slots)
                with torch.inference_mode():
                    self.graphs.capture(sizes, self._forward, self._barrier)
            self._barrier()

    def run(self, plan: Plan) -> Tensor:
        """fp32 [rows, vocab]: the logits after each row's last token. Valid until the next call."""
        with self.on_device(), torch.inference_mode():
            self.ranks.publish(plan)
            if plan.sources:
                self.ranks.broadcast(self._inputs.sampled)
            self._copy_slots(plan.restores)
            path, logits = "graph", self.graphs.replay(plan)
            if logits is None:
                path = "decode" if not plan.contexts else "mixed" if plan.generations else "prefill"
                logits = self._forward(self._inputs.load(plan))
            self._copy_slots(plan.saves)
            self.steps[path] += 1
            return logits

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
        self._vision = None
        self.ranks.close()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """The current device belongs to a thread, and steps may not run on the one that loaded."""
        device = torch.cuda.device(self.ranks.device) if self._on_gpu else nullcontext()
        with device, torch.no_grad():
            yield

    def _copy_slots(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            for caches in self.caches.values():
                caches.copy_slot(source, target)

    def _forward(self, batch: Batch) -> Tensor:
        def forward(comm: Communicator) -> Tensor:
            return self.models[comm.rank].forward(batch, self.caches[comm.rank])

        return self.ranks.run(forward)[0]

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

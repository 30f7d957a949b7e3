"""One process's share of an engine: its pipeline stages, and on rank 0 the vision tower."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from kimi_k3_vl.config.vision import VisionConfig
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.ranks import Channel, Ranks
from kimi_k3_vl.dry_run import load_kernels
from kimi_k3_vl.layers.model import KimiK3
from kimi_k3_vl.layers.vision import VisionEncoder
from kimi_k3_vl.runner.executor.early_stage import EarlyStage
from kimi_k3_vl.runner.executor.last_stage import LastStage, Sampling, StepOutput
from kimi_k3_vl.runner.executor.setup import Setup
from kimi_k3_vl.runner.executor.stage import StageRunner, padding_prompt
from kimi_k3_vl.runner.memory.sizing import plan_memory
from kimi_k3_vl.runner.sampling.sampler import warm_up_sampler
from kimi_k3_vl.runner.scheduler.output import SchedulerOutput
from kimi_k3_vl.runner.transfer import upload
from kimi_k3_vl.weights.checkpoint import WeightSource

_PATHS = ("graph", "decode", "prefill", "mixed", "prefill_graph", "mixed_graph")
_DRAFTING_PATHS = ("graph_cycle", "decode_cycle", "mixed_cycle", "mixed_graph_cycle")


class Worker:
    """Every process constructs one, executes the same steps on it, and closes it."""

    def __init__(self, setup: Setup, weights: WeightSource, ranks: Ranks) -> None:
        self.ranks, self._on_gpu = ranks, ranks.device.type == "cuda"
        self.name = setup.model_class.name
        self.early: list[EarlyStage] = []
        self.last: LastStage | None = None
        self._vision: VisionEncoder | None = None
        with ranks.together(), self.on_device():
            sharing, free = max(ranks.allgather(ranks.ranks_per_device)), self._free_bytes()
            self.deployment, capacity = plan_memory(setup, sharing, free)
            self.capacity = replace(capacity, drafting=setup.drafting(capacity))
            load_kernels(setup.model_class, setup.deployment, ranks.peer_memory, ranks.device)
            self._load(replace(setup, deployment=self.deployment), weights)
            if self._on_gpu:
                self._warm_up()
            self._barrier()
        self.steps = dict.fromkeys(_PATHS + _DRAFTING_PATHS * bool(self.capacity.drafting), 0)

    @property
    def stages(self) -> list[StageRunner]:
        return [*self.early, *filter(None, [self.last])]

    def submit(self, plan: SchedulerOutput, images: Tensor | None = None) -> Tensor | None:
        """On rank 0, starts a step in the other processes. Returns the `images` for `execute`."""
        self.ranks.publish(plan)
        if images is None:
            return None
        images = upload(images, images.dtype, self.ranks.device)
        if 0 in self.ranks.stages:
            return images
        self.ranks.links.send(images, Channel.IMAGES, self.ranks.stages[-1], 0)
        return None

    def execute(
        self, plan: SchedulerOutput, images: Tensor | None = None, sampling: Sampling | None = None
    ) -> StepOutput | None:
        """Launches the oldest submitted step on this process's stages, without waiting for it.

        An empty step makes the stages before the last take in all feedback that is outstanding.
        """
        self.ranks.deliver()
        output = self._launch(plan, images, sampling)
        if plan.rows:
            self.steps[self.stages[-1].path + "_cycle" * bool(plan.mode)] += 1
        return output

    def encode_image(self, patches: Tensor) -> Tensor:
        assert self._vision
        return self._vision(patches)

    def close(self) -> None:
        self._barrier()  # A peer may still be writing to this rank's memory.
        # This frees the graphs too. NCCL cannot shut down while one holds its kernels.
        self.early, self.last, self._vision = [], None, None
        self.ranks.close()

    @contextmanager
    def on_device(self) -> Iterator[None]:
        """The current device belongs to a thread, and steps may not run on the one that loaded."""
        device = torch.cuda.device(self.ranks.device) if self._on_gpu else nullcontext()
        with device, torch.no_grad():
            yield

    def _launch(
        self, plan: SchedulerOutput, images: Tensor | None = None, sampling: Sampling | None = None
    ) -> StepOutput | None:
        with self.on_device(), torch.inference_mode():
            for stage in self.early:
                stage.execute(plan, images)
            return self.last.execute(plan, images, sampling) if self.last and plan.rows else None

    def _load(self, setup: Setup, weights: WeightSource) -> None:
        deployment, ranks = setup.deployment, self.ranks

        def load(stage: int, comm: Communicator) -> tuple[int, KimiK3]:
            return comm.rank, setup.model_class(deployment, weights, comm, ranks.device, stage)

        for stage in ranks.stages:
            models = dict(ranks.run(partial(load, stage)))
            if deployment.stages[stage].is_last:
                self.last = LastStage(setup, models, ranks, self.capacity)
            else:
                self.early.append(EarlyStage(setup, models, ranks, self.capacity))
        if self.last and 0 in self.last.models and (vision := VisionConfig.of(deployment.config)):
            dtype = getattr(torch, deployment.dtype)
            self._vision = VisionEncoder(vision, weights, ranks.device, dtype)

    def _warm_up(self) -> None:
        """Captures the graphs, and pays every cost of first use that a request would meet: the
        libraries' start-up, the connections for large messages, and the largest activations."""
        torch.cuda.empty_cache()  # A capture cannot reuse or free what loading left in the cache.
        square = torch.ones(8, 8, dtype=torch.bfloat16, device=self.ranks.device)
        square.mm(square)  # cuBLAS loads now, while no peer spins on this rank under a deadline.
        for stage in self.stages if self.ranks.graph_safe else ():
            with torch.inference_mode():
                stage.capture()
        self._barrier()
        capacity = self.capacity
        longest = min(capacity.max_num_tokens, capacity.slots * capacity.max_seq_len)
        for tokens in (longest, 1):
            plan = padding_prompt(tokens, capacity)
            self._launch(replace(plan, unfinished=len(plan.contexts) - 1))
        self._launch(SchedulerOutput([], []))
        for stage in self.stages:
            stage.inputs.carried.zero_()
        if self.last and 0 in self.last.models:
            warm_up_sampler(self.deployment.config.vocab_size, self.ranks.device)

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

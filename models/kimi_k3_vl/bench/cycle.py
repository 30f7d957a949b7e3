"""A whole speculative cycle of one rank in loopback, beside the verify step that it contains."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl import routing
from kimi_k3_vl.bench import timing
from kimi_k3_vl.bench.step import RankBench, Shape, kernel_columns, randomized
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import CudaGraphConfig, Options
from kimi_k3_vl.distributed.backends.loopback import LoopbackRank
from kimi_k3_vl.distributed.ranks import Channel
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.ops.core.launch import recording
from kimi_k3_vl.runner.executor.last_stage import LastStage, Sampling
from kimi_k3_vl.runner.executor.setup import Setup
from kimi_k3_vl.runner.request import Request, SamplingParams
from kimi_k3_vl.runner.sampling.sampler import choose, draws_ahead
from kimi_k3_vl.runner.scheduler.output import SamplingMode, SchedulerOutput


def drafters_for(
    directory: Path, target: str, config: ModelConfig, shapes: list[Shape]
) -> Iterator[DrafterConfig]:
    """A drafter's config for each shape, whose rows are the bonus token and the drafts."""
    for shape in shapes:
        if shape.tokens < 2:
            raise ConfigError("--steps: a cycle has a token and its drafts, as in 1x8 or 8x8")
        drafter = DrafterConfig.load(directory, shape.tokens - 1)
        drafter.check_fits(config)
        mapping = routing.target_mapping(target)
        deployment = Deployment(config, mapping, "sm_90", speculation=drafter.kind, drafter=drafter)
        routing.resolve(deployment, "require")
        yield drafter


class CycleBench(RankBench):
    """The drafter's weights are random too, so its config is all that is read."""

    def measure_cycles(
        self, shapes: list[Shape], drafters: list[DrafterConfig]
    ) -> list[dict[str, Any]]:
        return list(map(self._cycle_row, shapes, drafters))

    def profile_cycle(self, shape: Shape, drafter: DrafterConfig) -> dict[str, Any]:
        if not self.model.stage.is_last:
            return {name: self.profile(shape)[name] for name in ("launches", "kernels")}
        stage, plan = self._last_stage(shape, drafter)
        with recording() as launched:
            stage.execute(plan, None, None)
        stage.capture()
        return kernel_columns(lambda: stage.execute(plan, None, None), launched)

    def _cycle_row(self, shape: Shape, drafter: DrafterConfig) -> dict[str, Any]:
        """A cycle is the server's whole step with drafts. Earlier stages only verify and commit."""
        times = dict.fromkeys(("verify_ms", "cycle_ms", "sampled_ms"), self.time(shape))
        if self.model.stage.is_last:
            stage, greedy = self._last_stage(shape, drafter)
            stage.capture()
            sampled = replace(greedy, mode=SamplingMode.SAMPLED)
            request = Request([0], 1, 2, SamplingParams(top_p=0.95), frozenset(), "")
            draws = [draws_ahead(request, row.end) for row in greedy.rows]
            sampling = Sampling(lambda logits, _: choose(logits, []), draws)
            for name, plan in (("cycle_ms", greedy), ("sampled_ms", sampled)):
                times[name] = timing.median_ms(partial(stage.execute, plan, None, sampling))
        return {
            "gpu": torch.cuda.get_device_name(),
            "target": self.model.name,
            "step": f"{shape.requests}x{shape.tokens}",
            "context": shape.context,
            **times,
        }

    def _last_stage(
        self, shape: Shape, drafter: DrafterConfig
    ) -> tuple[LastStage, SchedulerOutput]:
        """Its steps verify the same random tokens as `time`, so that both read the same experts."""
        model, comm = self.model, self.model.comm
        plan, capacity = self.plan(shape, drafter.lookahead)
        graphs = CudaGraphConfig(batch_sizes=[shape.requests], num_tokens=[])
        options = Options(load_format="dummy", cuda_graph_config=graphs)
        setup = Setup(
            drafter.directory, options, replace(self.deployment, drafter=drafter), type(model)
        )
        ranks = LoopbackRank(comm.size, self.device, comm.peer_memory)
        ranks.links = _Replayed(self.incoming(plan.num_tokens))
        stage = LastStage(setup, {0: model}, ranks, capacity)
        randomized(stage.caches[0])
        stage.inputs.load(plan)  # The page tables go to the device once, as they do in a server.
        rows = [replace(row, pages=()) for row in plan.generations]
        return stage, replace(plan, generations=rows, mode=SamplingMode.GREEDY, draft_next=True)


@dataclass(frozen=True)
class _Replayed:
    """The links of a stage that runs alone: it always receives the same planes."""

    planes: Tensor | None

    def send(self, x: Tensor, channel: Channel, source: int, target: int) -> None:
        """No stage listens."""

    def receive(self, out: Tensor, channel: Channel, source: int, target: int) -> None:
        assert self.planes is not None
        out.copy_(self.planes)

"""A whole speculative cycle of one rank in loopback, beside the verify step that it contains."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import timing
from kimi_k3_vl.bench.step import RankBench, Shape
from kimi_k3_vl.config.deployment import Deployment, pages_for
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.loopback import LoopbackRank
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.layers.aux_hidden import AuxLayers
from kimi_k3_vl.ops.core.launch import recording
from kimi_k3_vl.ops.spec.draft_paging import DraftRows
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.memory.caches import CacheLayout
from kimi_k3_vl.runner.scheduler.output import Capacity, Drafting, SamplingMode
from kimi_k3_vl.runner.spec.decoder import Rank, SpecDecoder
from kimi_k3_vl.weights.synthetic import SyntheticWeights


def drafters_for(
    directory: Path, target: str, config: ModelConfig, shapes: list[Shape]
) -> Iterator[DrafterConfig]:
    """One for each shape, whose rows are the anchor and the drafts."""
    for shape in shapes:
        if shape.tokens < 2:
            raise ConfigError("--steps: a cycle has a token and its drafts, as in 1x8 or 8x8")
        drafter = DrafterConfig.load(directory, shape.tokens - 1)
        drafter.check_fits(config)
        if pages_for(shape.context - shape.tokens + drafter.lookahead) > pages_for(shape.context):
            raise ConfigError(
                f"a context of {shape.context} leaves no room for the drafter's block"
            )
        mapping = routing.target_mapping(target)
        deployment = Deployment(config, mapping, "sm_90", speculation=drafter.kind, drafter=drafter)
        routing.resolve(deployment, "require")
        yield drafter


class CycleBench(RankBench):
    """The drafter's weights are random too, so its config is all that is read."""

    def measure_cycles(
        self, shapes: list[Shape], drafters: list[DrafterConfig]
    ) -> list[dict[str, Any]]:
        works = list(map(self.works, shapes, drafters))
        rows = []
        for shape, work in zip(shapes, works, strict=True):
            ms = {name: timing.median_ms(timing.captured(each)) for name, each in work.items()}
            rows.append(
                {
                    "gpu": torch.cuda.get_device_name(),
                    "target": self.model.name,
                    "step": f"{shape.requests}x{shape.tokens}",
                    "context": shape.context,
                    **{name: round(time, 3) for name, time in ms.items()},
                    "ratio": round(ms["cycle_ms"] / ms["verify_ms"], 3),
                }
            )
        for row, work in zip(rows, works, strict=True):  # last, as it slows later graphs
            with recording() as launched:
                work["cycle_ms"]()
            kernels = timing.breakdown(timing.captured(work["cycle_ms"]), launched)
            row["launches"] = sum(count for count, _ in kernels.values())
            row["kernels"] = {
                k: {"launches": n, "ms": round(t, 3)} for k, (n, t) in kernels.items()
            }
        return rows

    def works(self, shape: Shape, config: DrafterConfig) -> dict[str, Callable[[], object]]:
        """The verify step is given the cycle's own drafts, so that both read the same experts."""
        model, comm = self.model, self.model.comm
        self.layout = CacheLayout(replace(self.deployment, drafter=config))
        batch, caches = self.inputs(shape)
        weights, parts = SyntheticWeights(model.config), (model.embedding, model.head)
        drafter = routing.drafter_class(model)(config, weights, comm, *parts, shape.requests)
        rank = Rank(model, drafter, caches)  # type: ignore[arg-type]
        rank.caches.draft.pages.normal_()
        drafting = Drafting(shape.tokens, config.lookahead, shape.requests)
        capacity = Capacity(shape.requests, 1, shape.context, batch.num_tokens, drafting=drafting)
        ranks = LoopbackRank(comm.size, self.device, comm.peer_memory)
        cycles = SpecDecoder(ranks, {0: rank}, Inputs(capacity, 1, self.device), capacity)
        rows = DraftRows(batch.page_table, batch.kv_lens - shape.tokens)
        ids = drafter.draft(batch.input_ids[:: shape.tokens], rank.caches.draft, rows)
        drafted, kept = replace(batch, input_ids=ids.flatten()), torch.ones_like(batch.kv_lens)

        def verify() -> None:
            model.commit(model.verify(drafted, caches, AuxLayers((), True)), drafted, caches, kept)

        return {
            "verify_ms": verify,
            "cycle_ms": lambda: list(cycles.stages(SamplingMode.GREEDY, batch)),
            "sampled_ms": lambda: list(cycles.stages(SamplingMode.SAMPLED, batch)),
        }

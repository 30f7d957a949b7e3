"""What every pipeline stage has: its layers, caches and graphs, and a forward pass over them."""

import gc
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, Caches, ImageRows
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.graphs import batch_sizes, token_buckets
from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.ranks import Channel, Ranks
from kimi_k3_vl.distributed.sequence_parallel import own_rows
from kimi_k3_vl.layers.model import KimiK3
from kimi_k3_vl.layers.output import ModelOutput
from kimi_k3_vl.runner.executor.graphs import Graphs
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.executor.piecewise import Outputs, PiecewiseGraph
from kimi_k3_vl.runner.executor.setup import Setup
from kimi_k3_vl.runner.memory.caches import LayerCaches
from kimi_k3_vl.runner.scheduler.output import (
    RESERVED,
    Capacity,
    SamplingMode,
    ScheduledRequest,
    SchedulerOutput,
)
from kimi_k3_vl.runner.transfer import upload


class StageRunner:
    """It runs those ranks of one stage that are in this process. Nothing here waits for a GPU."""

    def __init__(
        self, setup: Setup, models: dict[int, KimiK3], ranks: Ranks, capacity: Capacity
    ) -> None:
        deployment, device = setup.deployment, ranks.device
        self.models, self.ranks, self.capacity = models, ranks, capacity
        model = next(iter(models.values()))
        self.stage = stage = model.stage
        self._last, self._config = deployment.mapping.pp_size - 1, setup.options.cuda_graph_config
        self.spec = CacheSpec.of(deployment, stage)
        self.caches = {rank: LayerCaches(self.spec, capacity, device) for rank in self.models}
        self.inputs = Inputs(capacity, self.spec.page_stride, device)
        self._like, self._group_size = (
            model.no_rows,
            deployment.mapping.tp_size,
        )
        # Graphs read the boundary from here. It starts as zeros, since captures run on it.
        self._planes = 0 if stage.is_first else deployment.boundary_planes(stage.layers.start)
        rows = max(MAX_WIDE_TOKENS, own_rows(capacity.max_num_tokens, self._group_size))
        shape = self._planes * rows, self._like.shape[1]
        self._boundary = {rank: self._like.new_zeros(shape) for rank in self.models}
        self.graphs: Graphs | None = None
        self.piecewise: dict[int, PiecewiseGraph] = {}
        self.path = ""  # This is how the latest step ran, under its name in the metrics.

    def capture(self) -> None:
        """Captures on the reserved slot and page, so that no request's state is touched."""
        gc.collect()  # Freeing another engine's graph during a capture would invalidate it.
        self.graphs = graphs = Graphs(self.ranks.barrier)
        capacity, drafting = self.capacity, self.capacity.drafting
        longest = min(capacity.max_num_tokens, capacity.slots * capacity.max_seq_len)
        buckets = token_buckets(self._config, longest, self.ranks.ranks_per_device > 1)
        # A replay attends for one rank at a time, so ranks that take turns cannot exchange there.
        if len(self.models) > 1 and any(model.dcp_size > 1 for model in self.models.values()):
            buckets = []
        # The largest go first, so that the smaller reuse their memory.
        for tokens in buckets[::-1]:
            batch = self.inputs.load(padding_prompt(tokens, capacity))
            forward = partial(self.forward, caches=self.caches)
            count = self.inputs.num_tokens
            self.piecewise[tokens] = PiecewiseGraph(graphs, forward, batch, count, self.caches)
        kinds = [(SchedulerOutput([], []), capacity.slots)]
        if drafting:
            verifying = (SchedulerOutput([], [], width=drafting.rows, mode=m) for m in SamplingMode)
            kinds += {self._kind(plan): (plan, drafting.requests) for plan in verifying}.values()
        plans = [kind.padded(n) for kind, most in kinds for n in batch_sizes(self._config, most)]
        for plan in sorted(plans, key=lambda plan: -plan.num_tokens):
            work = partial(self._eager, plan, self.inputs.load(plan, whole_table=True))
            graphs.capture(self._kind(plan), len(plan.generations), work)

    def forward(self, batch: Batch, caches: Mapping[int, Caches]) -> Outputs:
        def run(comm: Communicator) -> tuple[int, ModelOutput]:
            incoming = self._incoming(comm.rank, batch.num_tokens)
            return comm.rank, self.models[comm.rank].forward(batch, caches[comm.rank], incoming)

        return dict(self.ranks.run(run))

    def start(self, plan: SchedulerOutput, images: Tensor | None) -> tuple[Batch, Iterator[Any]]:
        """Launches the step as far as its first phase. The batch may end in padding requests."""
        self.copy_slots(plan.restores)
        size, bucket = self._graph_size(plan), self._bucket(plan)
        batch = self.inputs.load(plan.padded(size) if size else plan)
        if self.stage.is_first and plan.image_rows:
            batch = replace(batch, images=self._images(plan.image_rows, images))
        for rank in self.models:
            if (incoming := self._incoming(rank, bucket or batch.num_tokens)) is not None:
                source = self.stage.index - 1
                self.ranks.links.receive(incoming, Channel.FORWARD, source, self.stage.index)
        self.path = "decode" if not plan.contexts else "mixed" if plan.generations else "prefill"
        if self.graphs and size:
            self.path = "graph"
            return batch, self.graphs.replay(self._kind(plan), size)
        if bucket:
            self.path += "_graph"
            outputs = self.piecewise[bucket].replay(batch, self._recording(plan))
            return batch, self.phases(plan, batch, outputs)
        return batch, self._eager(plan, batch)

    def phases(self, plan: SchedulerOutput, batch: Batch, outputs: Outputs) -> Iterator[Any]:
        """What follows the forward pass. It is captured too, so it may read only the plan's
        kind."""
        raise NotImplementedError

    def copy_slots(self, pairs: list[tuple[int, int]]) -> None:
        for source, target in pairs:
            for caches in self.caches.values():
                caches.copy_slot(source, target)

    def _kind(self, plan: SchedulerOutput) -> tuple[int, SamplingMode | None]:
        """Only the last stage's graphs depend on how tokens are chosen."""
        return plan.width, plan.mode if self.stage.is_last else None

    def _eager(self, plan: SchedulerOutput, batch: Batch) -> Iterator[Any]:
        yield from self.phases(plan, batch, self.forward(batch, self._recording(plan)))

    def _recording(self, plan: SchedulerOutput) -> dict[int, Caches]:
        return {rank: each.recording(plan.num_verified) for rank, each in self.caches.items()}

    def _graph_size(self, plan: SchedulerOutput) -> int | None:
        if plan.contexts or not self.graphs:
            return None
        return self._padded(len(plan.generations), self.graphs.sizes(self._kind(plan)))

    def _bucket(self, plan: SchedulerOutput) -> int | None:
        """A step with images is not padded, as its embeddings are not all looked up."""
        if not plan.contexts or plan.image_rows:
            return None
        return self._padded(plan.num_tokens, sorted(self.piecewise))

    def _padded(self, count: int, sizes: list[int]) -> int | None:
        size = next((size for size in sizes if size >= count), None)
        return size if size == count or (self._config and self._config.enable_padding) else None

    def _incoming(self, rank: int, tokens: int) -> Tensor | None:
        if self.stage.is_first:
            return None
        rows = own_rows(tokens, self._group_size)
        return self._boundary[rank][: self._planes * rows].unflatten(0, (self._planes, rows))

    def _images(self, rows: list[int], embeddings: Tensor | None) -> ImageRows:
        """Only rank 0 of the world has the embeddings. This stage's first rank passes them on."""
        device = self.ranks.device
        if embeddings is None:
            embeddings = self._like.new_empty(len(rows), self._like.shape[1])
            if 0 in self.models:
                self.ranks.links.receive(embeddings, Channel.IMAGES, self._last, 0)
        self.ranks.broadcast(embeddings)
        return ImageRows(upload(rows, torch.int64, device), embeddings)


def padding_prompt(tokens: int, capacity: Capacity) -> SchedulerOutput:
    """A step of this many prompt tokens, which writes only to the reserved slot and page."""
    lengths = [
        min(capacity.max_seq_len, tokens - start)
        for start in range(0, tokens, capacity.max_seq_len)
    ]
    return SchedulerOutput([ScheduledRequest([0] * length, 0, RESERVED) for length in lengths], [])

"""Steps with a drafter. A cycle drafts, verifies, accepts, and commits what it accepted.

Between steps a request has only its anchor and its length, so plain steps and cycles can alternate
freely. Each row's token is chosen as in plain decoding, and a draft stands if it is that token.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.ranks import Ranks
from kimi_k3_vl.layers.aux_hidden import ModelOutput
from kimi_k3_vl.layers.drafter import Drafter
from kimi_k3_vl.ops.spec.accept import accept
from kimi_k3_vl.ops.spec.draft_paging import DraftRows
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.memory.caches import LayerCaches
from kimi_k3_vl.runner.sampling.sampler import SamplerOutput, draw_ahead
from kimi_k3_vl.runner.scheduler.output import Capacity, SamplingMode


@dataclass(frozen=True)
class Rank:
    model: Any
    drafter: Drafter
    caches: LayerCaches

    def verify(self, batch: Batch) -> ModelOutput:
        return self.model.verify(batch, self.caches, self.drafter.taps)


class SpecDecoder:
    """Runs all ranks of this process. Nothing here waits for the device."""

    def __init__(
        self, ranks: Ranks, parts: dict[int, Rank], inputs: Inputs, capacity: Capacity
    ) -> None:
        assert capacity.drafting
        self._ranks, self._parts, self._inputs = ranks, parts, inputs
        self._rows, drafter = capacity.drafting.rows, next(iter(parts.values())).drafter
        # A state can be saved for reuse only if a cycle ends where a page does.
        self._period = TOKENS_PER_PAGE if capacity.snapshots else 0
        self._vocab_size, most = drafter.config.vocab_size, capacity.drafting.requests * self._rows
        self.chosen = inputs.sampled.new_zeros(most)
        # All graphs leave their logits here, and so keep none of their own.
        shape = max(most, capacity.slots), drafter.comm.size, len(drafter.head)
        self._logits = inputs.sampled.new_empty(shape, dtype=torch.float32)

    def plain(self, batch: Batch) -> Tensor:
        """A step without drafts, whose rows the drafter also caches. Returns the logits."""
        contexts = batch.num_contexts
        starts = batch.kv_lens - 1
        for request, rows in enumerate(batch.seq_lens[:contexts]):
            starts[request].sub_(rows - 1)
        self._inputs.dropped.zero_()

        def step(comm: Communicator) -> Tensor:
            rank = self._parts[comm.rank]
            outputs = rank.verify(batch)
            rank.drafter.write_context_kv(outputs.features, batch, rank.caches.draft, starts)
            return comm.all_gather(outputs.logits)

        return self._joined(self._ranks.run(step)[0])

    def stages(self, mode: SamplingMode, batch: Batch) -> Iterator[Any]:
        """Yields the choice, and the rows that each request keeps.

        A guided cycle first yields the drafted ids and then the logits, and finds its tokens in
        `chosen` when it is resumed.
        """
        starts, anchors = batch.kv_lens - self._rows, batch.input_ids[:: self._rows]
        outputs: dict[int, ModelOutput] = {}
        ids: dict[int, Tensor] = {}

        def draft(comm: Communicator) -> Tensor:
            rank, rows = self._parts[comm.rank], DraftRows(batch.page_table, starts)
            ids[comm.rank] = rank.drafter.draft(anchors, rank.caches.draft, rows)
            return ids[comm.rank]

        def verify(comm: Communicator) -> Any:
            rank = self._parts[comm.rank]
            outputs[comm.rank] = rank.verify(replace(batch, input_ids=ids[comm.rank].flatten()))
            judge = rank.drafter.argmax if mode is SamplingMode.GREEDY else comm.all_gather
            return judge(outputs[comm.rank].logits)

        def finish(comm: Communicator) -> Tensor:
            rank = self._parts[comm.rank]
            verdict = accept(ids[comm.rank], chosen.view(-1, self._rows), starts, self._period)
            rank.model.commit(outputs[comm.rank], batch, rank.caches, verdict[2])
            rank.drafter.write_context_kv(
                outputs[comm.rank].features, batch, rank.caches.draft, starts
            )
            return verdict

        drafted = self._ranks.run(draft)[0]
        if mode is SamplingMode.GUIDED:
            yield drafted
        judged = self._ranks.run(verify)[0]
        if mode is SamplingMode.GREEDY:
            chosen, choice = judged.ids, SamplerOutput(judged.ids, judged.logits)
        else:
            logits, chosen, choice = self._joined(judged), self.chosen[: batch.num_tokens], None
            if mode is SamplingMode.GUIDED:
                yield logits
            else:
                choice = draw_ahead(logits, self._inputs.draws[: len(starts)], starts)
                chosen.copy_(choice.tokens)
            self._ranks.broadcast(chosen)  # Ranks that differed in one bit would part for good.
        verdict = self._ranks.run(finish)[0]
        self._inputs.carried[:, : len(starts)] = verdict[:2]
        yield choice, verdict[2]

    def _joined(self, shares: Tensor) -> Tensor:
        logits = self._logits[: shares.shape[1]].copy_(shares.transpose(0, 1))
        return logits.flatten(1)[:, : self._vocab_size]

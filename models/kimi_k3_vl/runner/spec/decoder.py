"""Speculative decoding on the last stage: accept a step's drafts, and draft for the next step.

Each row's token is chosen as in plain decoding, and a draft stands if it is that token. Drafts are
made at the end of a step, so that they reach the first stage together with the sampled tokens.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor

from kimi_k3_vl import routing
from kimi_k3_vl.batch import Batch
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.layers.drafter import Drafter
from kimi_k3_vl.ops.spec.accept import accept
from kimi_k3_vl.ops.spec.draft_paging import DraftRows
from kimi_k3_vl.ops.spec.global_argmax import Argmax
from kimi_k3_vl.runner.executor.graphs import Graphs
from kimi_k3_vl.runner.executor.inputs import LAST_TOKEN, LENGTH
from kimi_k3_vl.runner.executor.piecewise import Outputs
from kimi_k3_vl.runner.executor.setup import Setup
from kimi_k3_vl.runner.executor.stage import StageRunner
from kimi_k3_vl.runner.scheduler.output import RESERVED


class Verdict(NamedTuple):
    """Each has an entry for each request that had drafts."""

    tokens: Tensor  # This is the bonus token, which follows the accepted drafts.
    dropped: Tensor
    kept: Tensor


class SpecDecoder:
    def __init__(self, setup: Setup, stage: StageRunner) -> None:
        assert stage.capacity.drafting
        weights = setup.open_drafter()
        self._ranks, self._caches, self._inputs = stage.ranks, stage.caches, stage.inputs
        self._drafting, drafter_class = (
            stage.capacity.drafting,
            routing.drafter_class(setup.model_class),
        )

        def load(comm: Communicator) -> tuple[int, Drafter]:
            model, requests = stage.models[comm.rank], self._drafting.requests
            shared = comm, model.embedding, model.head
            config, arch = setup.deployment.drafter, setup.deployment.arch
            return comm.rank, drafter_class(config, weights, *shared, requests, arch)

        self.drafters = dict(self._ranks.run(load))
        # A state can be saved for reuse only if a step ends where a page does.
        self._period = TOKENS_PER_PAGE if stage.capacity.snapshots else 0
        self._slots = self._inputs.carried.new_zeros(self._drafting.requests)
        self._graphs: Graphs | None = None

    def capture(self, sizes: list[int]) -> None:
        """These graphs have their own memory, as they run before a step's outputs are read."""
        self._graphs = Graphs(self._ranks.barrier)
        for size in reversed(sizes):
            self._graphs.capture("draft", size, partial(self._draft, self._slots[:size]))

    def write_context_kv(self, batch: Batch, outputs: Outputs) -> None:
        """Caches every row of the step for the drafter. Later rows replace those that are
        dropped."""
        starts = batch.kv_lens - batch.seq_lens[-1]
        for request, rows in enumerate(batch.seq_lens[: batch.num_contexts]):
            starts[request] += batch.seq_lens[-1] - rows

        def write(comm: Communicator) -> None:
            aux_hidden = outputs[comm.rank].aux_hidden[: batch.num_tokens]
            cache = self._caches[comm.rank].draft
            self.drafters[comm.rank].write_context_kv(aux_hidden, batch, cache, starts)

        self._ranks.run(write)

    def argmax(self, outputs: Outputs) -> Argmax:
        """Greedy choice without gathering the logits."""

        def best(comm: Communicator) -> Argmax:
            output = outputs[comm.rank]
            return self.drafters[comm.rank].argmax(output.head.shard(output.hidden))

        return self._ranks.run(best)[0]

    def accept(self, batch: Batch, chosen: Tensor) -> Verdict:
        """Keeps each generation request's rows up to its first wrong draft, in the KDA states
        too."""
        rows, requests = self._drafting.rows, slice(batch.num_contexts, None)
        ids, starts = batch.input_ids[batch.num_ctx_tokens :], batch.kv_lens[requests] - rows
        verdict = Verdict(*accept(ids.view(-1, rows), chosen.view(-1, rows), starts, self._period))
        for caches in self._caches.values():
            caches.commit(caches.records(len(ids)), batch.state_slots[requests], verdict.kept)
        return verdict

    def draft(self, slots: Tensor, longest: int) -> None:
        """Writes drafts after the carried token of each slot. None is longer than `longest`."""
        sizes = self._graphs.sizes("draft") if self._graphs else []
        size = next((size for size in sizes if size >= len(slots)), None)
        if self._graphs and size:
            self._slots[: len(slots)], self._slots[len(slots) : size] = slots, RESERVED
            next(self._graphs.replay("draft", size))
        else:
            next(self._draft(slots, pages_for(longest + self._drafting.lookahead)))

    def _draft(self, slots: Tensor, pages: int | None = None) -> Iterator[None]:
        carried = self._inputs.carried
        state = carried.T[: LAST_TOKEN + 1].index_select(1, slots)
        rows = DraftRows(self._inputs.tables[:, :pages].index_select(0, slots), state[LENGTH])

        def draft(comm: Communicator) -> Tensor:
            cache = self._caches[comm.rank].draft
            return self.drafters[comm.rank].draft(state[LAST_TOKEN], cache, rows)

        carried[slots, LAST_TOKEN:] = self._ranks.run(draft)[0]
        yield

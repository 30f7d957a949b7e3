"""Continuous batching, first come first served, with chunked prefill and prefix reuse."""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.runner.request import Request
from kimi_k3_vl.runner.scheduler.block_pool import BlockPool
from kimi_k3_vl.runner.scheduler.output import Capacity, ScheduledRequest, SchedulerOutput
from kimi_k3_vl.runner.spec.acceptance import Acceptance, AcceptanceWindow


class Pending(NamedTuple):
    """A request's part in a step whose result has not arrived."""

    drafts: int
    snapshot: int | None  # of the state after it, in case that is at a page's end


@dataclass(eq=False)
class RunningRequest:
    """What a running request holds, and how far it has been scheduled."""

    request: Request
    slot: int
    pages: list[int]  # replaced when it grows, since rows refer to it
    context_len: int
    cached: int  # if all pending drafts are accepted
    checkpoints: set[int]  # lengths at which the prefill stops for a snapshot that is to last
    pending: deque[Pending] = field(default_factory=deque)
    window: AcceptanceWindow = field(default_factory=AcceptanceWindow)
    rolling: bytes | None = None  # the key of the snapshot that the next one replaces

    def __post_init__(self) -> None:
        self.committed = self.cached

    @property
    def least_cached(self) -> int:
        return self.cached - sum(step.drafts for step in self.pending)

    @property
    def prefilling(self) -> bool:
        return self.cached < self.context_len


class Scheduler:
    """A step may be scheduled before the tokens of the one before it are known, but no earlier.

    When pages run out, the newest request is preempted and is later prefilled again. The cache
    holds one sequence of the greatest length, so the oldest request always advances. Steps run in
    order, so what a request gives up may go to another at once.

    A step drafts only if it has no prompt, and never takes pages from a request to do so.
    """

    def __init__(self, capacity: Capacity, chunked_prefill: bool = True) -> None:
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, RunningRequest] = {}  # oldest first
        self.slots = BlockPool(range(1, 1 + capacity.slots))
        self.snapshots = BlockPool(
            range(1 + capacity.slots, 1 + capacity.slots + capacity.snapshots)
        )
        self.pages = BlockPool(range(1, 1 + capacity.pages))
        self.preemptions, self.acceptance = 0, Acceptance()
        self._capacity, self._chunked_prefill = capacity, chunked_prefill
        self._rows: dict[RunningRequest, int] = {}  # of the last step

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Frees what the request holds. Does nothing if it has already gone."""
        if seq := self.running.pop(request, None):
            self.slots.release(seq.slot)
            for page in reversed(seq.pages):  # a page is of no use without those before it
                self.pages.release(page)
            for snapshot in filter(None, (step.snapshot for step in seq.pending)):
                self.snapshots.release(snapshot)
        elif request in self.waiting:
            self.waiting.remove(request)

    def holds(self, seq: RunningRequest) -> bool:
        """A step's result counts only if this is still true when it arrives."""
        return self.running.get(seq.request) is seq

    def schedule(self) -> tuple[SchedulerOutput, list[RunningRequest]]:
        """The next step, and each row's request. It is empty if all wait for their last token."""
        self._grow()
        generating = [seq for seq in self.running.values() if _generates(seq)]
        prefilling = deque(seq for seq in self.running.values() if seq.prefilling)
        sources = [self._rows[s] for s in generating if s.cached >= len(s.request.tokens)]
        plan, seqs = SchedulerOutput([], [], sources=sources), []
        budget = self._capacity.max_num_tokens - len(generating)
        while budget and (seq := prefilling.popleft() if prefilling else self._admit(budget, plan)):
            end = min(seq.cached + budget, seq.context_len)
            end = min(
                [end, *(checkpoint for checkpoint in seq.checkpoints if checkpoint > seq.cached)]
            )
            budget -= end - seq.cached
            plan.contexts.append(self._advance(seq, end, plan))
            seqs.append(seq)
        if not plan.contexts:
            plan = replace(plan, width=self._make_room_for_drafts(generating))
        plan.generations.extend(self._advance(s, s.cached + plan.width, plan) for s in generating)
        seqs += generating
        self._rows = {seq: row for row, seq in enumerate(seqs)}
        return plan, seqs

    def commit(self, seq: RunningRequest, length: int) -> None:
        """Takes the result of a request's oldest step, once its logits are known to be finite.

        The first `length` tokens stand, and are offered for reuse.
        """
        (drafts, snapshot), before, seq.committed = seq.pending.popleft(), seq.committed, length
        if drafting := self._capacity.drafting if drafts else None:
            kept = length - before
            seq.cached -= drafting.rows - kept
            seq.window.count(drafts, kept, length, drafting.threshold)
            for tally in (self.acceptance, seq.request.acceptance):
                tally.count(drafts, kept)
        first = before // TOKENS_PER_PAGE
        if self._capacity.snapshots and length // TOKENS_PER_PAGE > first:
            keys = seq.request.page_keys(length)
            for index in range(first, len(keys)):
                self.pages.cache(seq.pages[index], keys[index])
            if snapshot and length % TOKENS_PER_PAGE == 0:
                self.snapshots.evict(seq.rolling)
                self.snapshots.cache(snapshot, keys[-1])
                seq.rolling = None if length in seq.checkpoints else keys[-1]
        if snapshot:
            self.snapshots.release(snapshot)

    def _make_room_for_drafts(self, seqs: list[RunningRequest]) -> int:
        """The tokens in each generation row, which is one if the step should not draft."""
        drafting = self._capacity.drafting
        if not drafting or not 0 < len(seqs) <= drafting.requests:
            return 1
        ends = [seq.cached + drafting.lookahead for seq in seqs]
        fresh = [max(0, pages_for(end) - len(s.pages)) for s, end in zip(seqs, ends, strict=True)]
        resting = sum(seq.committed < seq.window.resumes_at for seq in seqs)
        # A plain step must fit after this one, since it may be scheduled before any draft drops.
        fits = max(ends) < self._capacity.max_seq_len and sum(fresh) <= len(self.pages.free)
        if not fits or 2 * resting > len(seqs):
            return 1
        for seq, count in zip(seqs, fresh, strict=True):
            if count:
                seq.pages = [*seq.pages, *(self.pages.take() for _ in range(count))]
        return drafting.rows

    def _grow(self) -> None:
        for seq in filter(_generates, list(self.running.values())):
            while self.holds(seq) and len(seq.pages) < pages_for(seq.cached + 1):
                if self.pages.free:
                    seq.pages = [*seq.pages, self.pages.take()]
                else:
                    newest = next(reversed(self.running))
                    self.remove(newest)
                    self.waiting.appendleft(newest)
                    self.preemptions += 1

    def _admit(self, budget: int, plan: SchedulerOutput) -> RunningRequest | None:
        if not self.waiting or not self.slots.free:
            return None
        request = self.waiting[0]
        length = len(request.tokens)
        pages, snapshot, checkpoints = self._match(request)
        cached = len(pages) * TOKENS_PER_PAGE
        # A preempted request may have outgrown a step, so it is chunked whatever the setting.
        fits = length - cached <= budget or self._chunked_prefill or request.num_generated
        # Without room for one more token, it could be preempted before its first, again and again.
        fresh = pages_for(length + 1) - len(pages)
        if not fits or fresh + sum(p in self.pages.free for p in pages) > len(self.pages.free):
            return None
        pages = [*map(self.pages.share, pages), *(self.pages.take() for _ in range(fresh))]
        seq = RunningRequest(request, self.slots.take(), pages, length, cached, checkpoints)
        if snapshot:
            plan.restores.append((snapshot, seq.slot))
            self.snapshots.release(self.snapshots.share(snapshot))  # now the last to be taken
        if request.cached_tokens is None:
            request.cached_tokens = cached
        self.running[self.waiting.popleft()] = seq
        return seq

    def _match(self, request: Request) -> tuple[list[int], int | None, set[int]]:
        """The pages and the snapshot of the longest prefix that has both, and the checkpoints.

        One checkpoint is where the prompt leaves the cached pages, since others may leave there.
        The other is its last whole page. The last token is always left, to give the logits.
        """
        if not self._capacity.snapshots:
            return [], None, set()
        keys, snapshots = request.page_keys(len(request.tokens) - 1), self.snapshots.by_key
        known = list(takewhile(self.pages.by_key.__contains__, keys))
        checkpoints = {len(known) * TOKENS_PER_PAGE, len(keys) * TOKENS_PER_PAGE}
        while known and known[-1] not in snapshots:
            known.pop()
        pages = [self.pages.by_key[key] for key in known]
        return pages, snapshots[known[-1]] if known else None, checkpoints

    def _advance(self, seq: RunningRequest, end: int, plan: SchedulerOutput) -> ScheduledRequest:
        tokens = seq.request.tokens[seq.cached : end]
        tokens += [0] * (end - seq.cached - len(tokens))  # the device fills these in
        row, seq.cached = ScheduledRequest(tokens, seq.cached, seq.slot, seq.pages), end
        drafts, snapshot = plan.width - 1, None
        if end - end % TOKENS_PER_PAGE >= seq.least_cached - drafts and self.snapshots.free:
            snapshot = self.snapshots.take()
            plan.saves.append((seq.slot, snapshot))
        seq.pending.append(Pending(drafts, snapshot))
        return row


def _generates(seq: RunningRequest) -> bool:
    return not seq.prefilling and seq.least_cached + 1 < seq.request.max_len

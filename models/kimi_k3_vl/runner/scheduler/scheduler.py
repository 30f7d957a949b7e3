"""Continuous batching, with chunked prefill, prefix reuse, drafts and pipeline microbatches."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import islice

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.runner.request import Request
from kimi_k3_vl.runner.scheduler.admission import admit
from kimi_k3_vl.runner.scheduler.block_pool import BlockPool
from kimi_k3_vl.runner.scheduler.output import (
    Capacity,
    ScheduledRequest,
    SchedulerOutput,
    ScoredPrompt,
)
from kimi_k3_vl.runner.scheduler.policy import microbatch, share_budget, whole_prompts
from kimi_k3_vl.runner.scheduler.prefix_cache import PrefixCache
from kimi_k3_vl.runner.scheduler.running import Pending, RunningRequest
from kimi_k3_vl.runner.spec.acceptance import Acceptance

_SNAPSHOTS_A_CHUNK = 2  # The KDA prefill writes at most this many for one context.
_LEAST_PIPELINED_CHUNK = 2048  # A shorter chunk spends its time reading the experts' weights.
_OVERTAKERS = 8  # This many requests are tried behind one that waits for pages.


@dataclass(frozen=True)
class Policy:
    stages: int = 1
    chunked_prefill: bool = True
    overlap: bool = True  # A request's next step may be scheduled before its last token is known.
    max_prefill_tokens_while_decoding: int | None = None


class Scheduler:
    """When pages run out, the newest request is preempted and later prefilled again. The cache
    holds one sequence of the greatest length, so the oldest request always advances. Steps run in
    order, so what a request gives up may go to another at once. Drafts never cause a preemption.
    """

    def __init__(self, capacity: Capacity, policy: Policy | None = None) -> None:
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, RunningRequest] = {}  # The oldest is first.
        self.slots, self.cache = BlockPool(range(1, 1 + capacity.slots)), PrefixCache(capacity)
        self.pages, self.snapshots = self.cache.pages, self.cache.snapshots
        self.preemptions, self.acceptance = 0, Acceptance()
        self._capacity, self._policy = capacity, policy or Policy()
        self._step = self._overtaken = 0

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Frees what the request holds. Does nothing if it has already gone."""
        if not (seq := self.running.pop(request, None)):
            if request in self.waiting:
                self.waiting.remove(request)
            return
        self.slots.release(seq.slot)
        for page in reversed(seq.pages):  # A page is of no use without those before it.
            self.pages.release(page)
        for step in seq.pending:
            self._release_snapshots(step)
        for follower in reversed([each for each in self.running.values() if each.leader is seq]):
            self._requeue(follower.request)
            follower.request.cached_tokens = None

    def holds(self, seq: RunningRequest) -> bool:
        """A step's result counts only if this is still true when it arrives."""
        return self.running.get(seq.request) is seq

    def schedule(self) -> tuple[SchedulerOutput, list[RunningRequest]]:
        """The next step, and each row's request. It is empty if all wait for earlier results."""
        plan, policy = SchedulerOutput([], [], carried=True), self._policy
        self._grow()
        self._admit(plan)
        prefilling = [seq for seq in self.running.values() if seq.prefilling and not seq.leader]
        generating = [seq for seq in self.running.values() if seq.generating]
        decoding = microbatch(generating, self._step, policy.stages, may_be_empty=bool(prefilling))
        decoding = [seq for seq in decoding if len(seq.pending) <= policy.overlap]
        plan = replace(plan, width=self._width(decoding, bool(prefilling)))
        budget = self._capacity.max_num_tokens - len(decoding) * plan.width
        ends = self._chunk_ends(prefilling, budget, bool(generating))
        prompts = sorted(ends, key=lambda seq: ends[seq] == seq.context_len)
        for seq in prompts:
            plan.contexts.append(self._prefill(seq, ends[seq], plan))
        plan.generations.extend(self._advance(s, s.cached + plan.width, plan) for s in decoding)
        seqs, unfinished = prompts + decoding, sum(seq.prefilling for seq in prompts)
        draft_next = self._make_room_for_drafts(seqs[unfinished:])
        for seq in seqs:
            seq.last_step, seq.has_drafts = self._step, draft_next
        self._step += bool(seqs)
        plan.contexts[:] = map(_with_new_pages, plan.contexts, prompts)
        plan.generations[:] = map(_with_new_pages, plan.generations, decoding)
        return replace(plan, unfinished=unfinished, draft_next=draft_next), seqs

    def commit(self, seq: RunningRequest, length: int) -> None:
        """Takes the result of a request's oldest step, once its logits are known to be finite.

        The first `length` tokens stand, and are offered for reuse.
        """
        step, before, seq.committed = seq.pending.popleft(), seq.committed, length
        if drafting := self._capacity.drafting if step.drafts else None:
            kept = length - before
            seq.cached -= drafting.rows - kept
            seq.window.count(step.drafts, kept, length, drafting.threshold)
            for tally in (self.acceptance, seq.request.acceptance):
                tally.count(step.drafts, kept)
        self.cache.offer(seq, before, length, step.snapshots)
        self._release_snapshots(step)

    def _release_snapshots(self, step: Pending) -> None:
        for snapshot in step.snapshots.values():
            self.snapshots.release(snapshot)

    def _requeue(self, request: Request) -> None:
        self.remove(request)
        self.waiting.appendleft(request)

    def _grow(self) -> None:
        """Gives each decoding request a page for its next token."""
        for seq in [seq for seq in self.running.values() if seq.generating]:
            while len(seq.pages) < pages_for(seq.cached + 1) and self.holds(seq):
                if self.pages.free:
                    seq.pages.append(self.cache.take_page())
                else:
                    self._requeue(next(reversed(self.running)))
                    self.preemptions += 1

    def _admit(self, plan: SchedulerOutput) -> None:
        """First come, first served. A bounded number may overtake a request that waits for
        pages."""

        def start(request: Request) -> bool:
            seq = admit(request, self.running.values(), self.slots, self.cache, plan)
            if seq:
                self.waiting.remove(request)
                self.running[request] = seq
            return seq is not None

        while self.waiting and self.slots.free and start(self.waiting[0]):
            self._overtaken = 0
        for request in list(islice(self.waiting, 1, 1 + _OVERTAKERS)):
            if self.slots.free and self._overtaken < self._capacity.slots:
                self._overtaken += start(request)

    def _width(self, decoding: list[RunningRequest], has_prompts: bool) -> int:
        """The tokens in each generation row. Drafts leave prompts at least half of a step."""
        drafting = self._capacity.drafting
        if not drafting or not decoding or not all(seq.has_drafts for seq in decoding):
            return 1
        room = self._capacity.max_num_tokens // (2 if has_prompts else 1)
        return (
            drafting.rows if len(decoding) <= min(drafting.requests, room // drafting.rows) else 1
        )

    def _chunk_ends(
        self, prefilling: list[RunningRequest], budget: int, others_decode: bool
    ) -> dict[RunningRequest, int]:
        """Where each prompt that has a part in this step stops."""
        policy, remaining = self._policy, [seq.context_len - seq.cached for seq in prefilling]
        if not prefilling or not policy.chunked_prefill:
            shares = whole_prompts(prefilling, budget)
        else:
            # A short prompt beside a long one waits for the whole step, as a decoding request does.
            bound = policy.max_prefill_tokens_while_decoding or budget
            if others_decode or (min(remaining) <= bound and max(remaining) > budget):
                budget = min(budget, bound)
            if policy.stages > 1:  # A prompt that one step could hold still fills every stage.
                budget = min(
                    budget, max(_LEAST_PIPELINED_CHUNK, -(-sum(remaining) // policy.stages))
                )
            shares = share_budget(remaining, budget)
        ends = {}
        for seq, share in zip(prefilling, shares, strict=True):
            if share:
                ahead = sorted(length for length in seq.checkpoints if length > seq.cached)
                ends[seq] = min([seq.cached + share, *ahead[_SNAPSHOTS_A_CHUNK:]])
        return ends

    def _prefill(self, seq: RunningRequest, end: int, plan: SchedulerOutput) -> ScheduledRequest:
        """Schedules a chunk, with the snapshots that fall in it and the followers that it frees."""
        request, start, index = seq.request, seq.cached, len(plan.contexts)
        top_k = request.params.prompt_logprobs
        if top_k is not None and len(request.prompt_logprobs) < min(end, request.prompt_len - 1):
            targets = request.tokens[start + 1 : min(end + 1, request.prompt_len)]
            plan.scored.append(ScoredPrompt(index, targets, top_k))
        snapshots: dict[int | None, int] = {}
        for length in sorted(length for length in seq.checkpoints if start < length <= end):
            followers = list(filter(self.holds, seq.checkpoints[length]))
            slots = [follower.slot for follower in followers]
            for follower in followers:
                follower.leader = None
            if length < end and self.snapshots.free:
                slots.insert(0, snapshots.setdefault(length, self.snapshots.take()))
            source = seq.slot
            if length < end and slots:
                source = slots.pop(0)
                plan.snapshots.append((index, length - start, source))
            plan.saves.extend((source, slot) for slot in slots)
        return self._advance(seq, end, plan, snapshots)

    def _advance(
        self, seq: RunningRequest, end: int, plan: SchedulerOutput,
        snapshots: dict[int | None, int] | None = None,
    ) -> ScheduledRequest:  # fmt: skip
        """Schedules the tokens up to `end`, and a snapshot if the step may end where a page
        does."""
        if seq.prefilling:
            tokens, drafts = seq.request.tokens[seq.cached : end], 0
        else:
            tokens, drafts = [0] * plan.width, plan.width - 1
        row, seq.cached = ScheduledRequest(tokens, seq.cached, seq.slot), end
        snapshots = snapshots or {}
        if end - end % TOKENS_PER_PAGE >= seq.least_cached - drafts and self.snapshots.free:
            snapshots[None] = self.snapshots.take()
            plan.saves.append((seq.slot, snapshots[None]))
        seq.pending.append(Pending(drafts, snapshots))
        return row

    def _make_room_for_drafts(self, seqs: list[RunningRequest]) -> bool:
        """Whether a step should end by drafting for these requests. If so, they get the pages."""
        drafting = self._capacity.drafting
        if not drafting or len(seqs) > drafting.requests or not any(s.generating for s in seqs):
            return False
        ends = [seq.cached + drafting.lookahead for seq in seqs]
        fresh = [max(0, pages_for(end) - len(s.pages)) for s, end in zip(seqs, ends, strict=True)]
        backing_off = sum(seq.committed < seq.window.resumes_at for seq in seqs)
        # A plain step must fit after the next one, since it may be scheduled before any draft
        # drops.
        fits = max(ends) < self._capacity.max_seq_len and sum(fresh) <= len(self.pages.free)
        if not fits or 2 * backing_off > len(seqs):
            return False
        for seq, count in zip(seqs, fresh, strict=True):
            seq.pages.extend(self.cache.take_page() for _ in range(count))
        return True


def _with_new_pages(row: ScheduledRequest, seq: RunningRequest) -> ScheduledRequest:
    first, seq.pages_sent = seq.pages_sent, len(seq.pages)
    return (
        replace(row, pages=seq.pages[first:], first_page=first) if first < len(seq.pages) else row
    )

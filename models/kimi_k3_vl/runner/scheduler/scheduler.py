"""Continuous batching, first come first served, with chunked prefill and prefix reuse."""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.runner.request import Request
from kimi_k3_vl.runner.scheduler.block_pool import Pool
from kimi_k3_vl.runner.scheduler.output import Limits, Plan, Row
from kimi_k3_vl.runner.spec.acceptance import Acceptance, Trial


class Pending(NamedTuple):
    """A seat's part in a step whose result has not arrived."""

    drafts: int
    snapshot: int | None  # of the state after it, in case that is at a page's end


@dataclass(eq=False)
class Seat:
    """What a running request holds, and how far it has been scheduled."""

    request: Request
    slot: int
    pages: list[int]  # replaced when it grows, since rows refer to it
    context_len: int
    cached: int  # if all pending drafts are accepted
    marks: set[int]  # lengths at which the prefill stops for a snapshot that is to last
    pending: deque[Pending] = field(default_factory=deque)
    trial: Trial = field(default_factory=Trial)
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

    When pages run out, the newest request gives up its seat and is later prefilled again. The cache
    holds one sequence of the greatest length, so the oldest request always advances. Steps run in
    order, so what a request gives up may go to another at once.

    A step drafts only if it has no prompt, and never takes pages from a request to do so.
    """

    def __init__(self, limits: Limits, chunked_prefill: bool = True) -> None:
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Seat] = {}  # oldest first
        self.slots = Pool(range(1, 1 + limits.slots))
        self.snapshots = Pool(range(1 + limits.slots, 1 + limits.slots + limits.snapshots))
        self.pages = Pool(range(1, 1 + limits.pages))
        self.preemptions, self.acceptance = 0, Acceptance()
        self._limits, self._chunked_prefill = limits, chunked_prefill
        self._rows: dict[Seat, int] = {}  # of the last step

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Frees what the request holds. Does nothing if it has already gone."""
        if seat := self.running.pop(request, None):
            self.slots.release(seat.slot)
            for page in reversed(seat.pages):  # a page is of no use without those before it
                self.pages.release(page)
            for snapshot in filter(None, (step.snapshot for step in seat.pending)):
                self.snapshots.release(snapshot)
        elif request in self.waiting:
            self.waiting.remove(request)

    def holds(self, seat: Seat) -> bool:
        """A step's result counts only if this is still true when it arrives."""
        return self.running.get(seat.request) is seat

    def schedule(self) -> tuple[Plan, list[Seat]]:
        """The next step, and each row's seat. It is empty if all wait for their last token."""
        self._grow()
        generating = [seat for seat in self.running.values() if _generates(seat)]
        prefilling = deque(seat for seat in self.running.values() if seat.prefilling)
        sources = [self._rows[s] for s in generating if s.cached >= len(s.request.tokens)]
        plan, seats = Plan([], [], sources=sources), []
        budget = self._limits.max_num_tokens - len(generating)
        while budget and (
            seat := prefilling.popleft() if prefilling else self._admit(budget, plan)
        ):
            end = min(seat.cached + budget, seat.context_len)
            end = min([end, *(mark for mark in seat.marks if mark > seat.cached)])
            budget -= end - seat.cached
            plan.contexts.append(self._advance(seat, end, plan))
            seats.append(seat)
        if not plan.contexts:
            plan = replace(plan, width=self._make_room_for_drafts(generating))
        plan.generations.extend(self._advance(s, s.cached + plan.width, plan) for s in generating)
        seats += generating
        self._rows = {seat: row for row, seat in enumerate(seats)}
        return plan, seats

    def commit(self, seat: Seat, length: int) -> None:
        """Takes the result of a seat's oldest step, once its logits are known to be finite.

        The first `length` tokens stand, and are offered for reuse.
        """
        (drafts, snapshot), before, seat.committed = seat.pending.popleft(), seat.committed, length
        if drafting := self._limits.drafting if drafts else None:
            kept = length - before
            seat.cached -= drafting.rows - kept
            seat.trial.count(drafts, kept, length, drafting.threshold)
            for tally in (self.acceptance, seat.request.acceptance):
                tally.count(drafts, kept)
        first = before // TOKENS_PER_PAGE
        if self._limits.snapshots and length // TOKENS_PER_PAGE > first:
            keys = seat.request.page_keys(length)
            for index in range(first, len(keys)):
                self.pages.name(seat.pages[index], keys[index])
            if snapshot and length % TOKENS_PER_PAGE == 0:
                self.snapshots.forget(seat.rolling)
                self.snapshots.name(snapshot, keys[-1])
                seat.rolling = None if length in seat.marks else keys[-1]
        if snapshot:
            self.snapshots.release(snapshot)

    def _make_room_for_drafts(self, seats: list[Seat]) -> int:
        """The tokens in each generation row, which is one if the step should not draft."""
        drafting = self._limits.drafting
        if not drafting or not 0 < len(seats) <= drafting.requests:
            return 1
        ends = [seat.cached + drafting.reach for seat in seats]
        fresh = [max(0, pages_for(end) - len(s.pages)) for s, end in zip(seats, ends, strict=True)]
        resting = sum(seat.committed < seat.trial.resumes_at for seat in seats)
        # A plain step must fit after this one, since it may be scheduled before any draft drops.
        fits = max(ends) < self._limits.max_seq_len and sum(fresh) <= len(self.pages.free)
        if not fits or 2 * resting > len(seats):
            return 1
        for seat, count in zip(seats, fresh, strict=True):
            if count:
                seat.pages = [*seat.pages, *(self.pages.take() for _ in range(count))]
        return drafting.rows

    def _grow(self) -> None:
        for seat in filter(_generates, list(self.running.values())):
            while self.holds(seat) and len(seat.pages) < pages_for(seat.cached + 1):
                if self.pages.free:
                    seat.pages = [*seat.pages, self.pages.take()]
                else:
                    newest = next(reversed(self.running))
                    self.remove(newest)
                    self.waiting.appendleft(newest)
                    self.preemptions += 1

    def _admit(self, budget: int, plan: Plan) -> Seat | None:
        if not self.waiting or not self.slots.free:
            return None
        request = self.waiting[0]
        length = len(request.tokens)
        pages, snapshot, marks = self._match(request)
        cached = len(pages) * TOKENS_PER_PAGE
        # A preempted request may have outgrown a step, so it is chunked whatever the setting.
        fits = length - cached <= budget or self._chunked_prefill or request.num_generated
        # Without room for one more token, it could lose its seat before its first, again and again.
        fresh = pages_for(length + 1) - len(pages)
        if not fits or fresh + sum(p in self.pages.free for p in pages) > len(self.pages.free):
            return None
        pages = [*map(self.pages.share, pages), *(self.pages.take() for _ in range(fresh))]
        seat = Seat(request, self.slots.take(), pages, length, cached, marks)
        if snapshot:
            plan.restores.append((snapshot, seat.slot))
            self.snapshots.release(self.snapshots.share(snapshot))  # now the last to be taken
        if request.cached_tokens is None:
            request.cached_tokens = cached
        self.running[self.waiting.popleft()] = seat
        return seat

    def _match(self, request: Request) -> tuple[list[int], int | None, set[int]]:
        """The pages and the snapshot of the longest prefix that has both, and a seat's marks.

        One mark is where the prompt parts from the cached pages, since others may part there too.
        The other is its last whole page. The last token is always left, to give the logits.
        """
        if not self._limits.snapshots:
            return [], None, set()
        keys, snapshots = request.page_keys(len(request.tokens) - 1), self.snapshots.by_key
        known = list(takewhile(self.pages.by_key.__contains__, keys))
        marks = {len(known) * TOKENS_PER_PAGE, len(keys) * TOKENS_PER_PAGE}
        while known and known[-1] not in snapshots:
            known.pop()
        pages = [self.pages.by_key[key] for key in known]
        return pages, snapshots[known[-1]] if known else None, marks

    def _advance(self, seat: Seat, end: int, plan: Plan) -> Row:
        tokens = seat.request.tokens[seat.cached : end]
        tokens += [0] * (end - seat.cached - len(tokens))  # the device fills these in
        row, seat.cached = Row(tokens, seat.cached, seat.slot, seat.pages), end
        drafts, snapshot = plan.width - 1, None
        if end - end % TOKENS_PER_PAGE >= seat.least_cached - drafts and self.snapshots.free:
            snapshot = self.snapshots.take()
            plan.saves.append((seat.slot, snapshot))
        seat.pending.append(Pending(drafts, snapshot))
        return row


def _generates(seat: Seat) -> bool:
    return not seat.prefilling and seat.least_cached + 1 < seat.request.max_len

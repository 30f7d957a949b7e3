"""Continuous batching, first come first served, with chunked prefill."""

from collections import deque
from dataclasses import dataclass

from kimi_k3_vl.runner.plan import Limits, Plan, Row, pages_for
from kimi_k3_vl.runner.request import Request


@dataclass
class _Seat:
    """What a running request holds, and how far it has come."""

    slot: int
    pages: list[int]
    context_len: int
    cached: int = 0

    @property
    def prefilling(self) -> bool:
        return self.cached < self.context_len


class Scheduler:
    """When pages run out, the newest request gives up its own and is later prefilled again.

    The cache holds one sequence of the greatest length, so the oldest request always advances.
    """

    def __init__(self, limits: Limits, chunked_prefill: bool = True) -> None:
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, _Seat] = {}  # oldest first
        self.free_slots = list(range(limits.slots, 0, -1))
        self.free_pages = list(range(limits.pages, 0, -1))
        self._max_num_tokens, self._chunked_prefill = limits.max_num_tokens, chunked_prefill

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Frees what the request holds. Does nothing if it has already gone."""
        if seat := self.running.pop(request, None):
            self.free_slots.append(seat.slot)
            self.free_pages += seat.pages
        elif request in self.waiting:
            self.waiting.remove(request)

    def schedule(self) -> tuple[Plan, dict[int, Request]]:
        """The next step, and by row the requests that get a token from it.

        The caller appends those tokens, or removes the requests, before the next call.
        """
        self._grow()
        generating = [request for request, seat in self.running.items() if not seat.prefilling]
        prefilling = deque(request for request, seat in self.running.items() if seat.prefilling)
        budget = self._max_num_tokens - len(generating)
        contexts = {}
        while budget and (request := prefilling.popleft() if prefilling else self._admit(budget)):
            contexts[request] = self._advance(request, budget)
            budget -= len(contexts[request].tokens)
        plan = Plan(list(contexts.values()), [self._advance(request, 1) for request in generating])
        rows = enumerate([*contexts, *generating])
        return plan, {row: request for row, request in rows if not self.running[request].prefilling}

    def owner(self, row: Row) -> Request:
        return next(request for request, seat in self.running.items() if seat.slot == row.slot)

    def _grow(self) -> None:
        for request, seat in list(self.running.items()):
            while request in self.running and len(seat.pages) < pages_for(len(request.tokens)):
                if self.free_pages:
                    seat.pages.append(self.free_pages.pop())
                else:
                    newest = next(reversed(self.running))
                    self.remove(newest)
                    self.waiting.appendleft(newest)

    def _admit(self, budget: int) -> Request | None:
        if not self.waiting or not self.free_slots:
            return None
        request = self.waiting[0]
        length = len(request.tokens)
        # A preempted request may have outgrown a step, so it is chunked whatever the setting.
        fits = length <= budget or self._chunked_prefill or request.num_generated
        if not fits or pages_for(length) > len(self.free_pages):
            return None
        pages = [self.free_pages.pop() for _ in range(pages_for(length))]
        self.running[request] = _Seat(self.free_slots.pop(), pages, length)
        return self.waiting.popleft()

    def _advance(self, request: Request, most: int) -> Row:
        seat = self.running[request]
        tokens = request.tokens[seat.cached : seat.cached + most]
        row = Row(tokens, seat.cached, seat.slot, list(seat.pages))
        seat.cached += len(tokens)
        return row

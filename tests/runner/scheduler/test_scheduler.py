import random
from collections import Counter, deque
from dataclasses import replace

import pytest

from kimi_k3_vl.runner.scheduler.output import RESERVED, Capacity, Drafting
from kimi_k3_vl.runner.scheduler.scheduler import Policy, Scheduler
from tests.runner.support import assert_all_free, make_request


def scheduler_with(lengths, slots=4, pages=16, budget=64, chunked=True):
    scheduler = Scheduler(
        Capacity(slots, pages, pages * 64, budget), Policy(chunked_prefill=chunked)
    )
    requests = [make_request(range(length)) for length in lengths]
    for request in requests:
        scheduler.add(request)
    return scheduler, requests


def step(scheduler):
    """The lengths of the contexts, and the number of generation rows."""
    plan, seqs = scheduler.schedule()
    for seq in seqs:
        seq.request.tokens += [] if seq.prefilling else [0]
        scheduler.commit(seq, seq.cached)
    return [len(row.tokens) for row in plan.contexts], len(plan.generations)


def test_a_long_prompt_is_chunked_into_what_generation_leaves_of_the_budget():
    scheduler, _ = scheduler_with([3, 20], budget=10)
    assert [step(scheduler) for _ in range(4)] == [([7, 3], 0), ([9], 1), ([4], 1), ([], 2)]


def test_without_chunking_a_prompt_waits_until_it_fits_whole():
    scheduler, _ = scheduler_with([3, 9], budget=10, chunked=False)
    assert [step(scheduler) for _ in range(2)] == [([3], 0), ([9], 1)]


def test_a_prompt_of_one_token_is_a_context_and_not_a_generation():
    scheduler, _ = scheduler_with([1])
    assert [step(scheduler) for _ in range(2)] == [([1], 0), ([], 1)]


def test_a_request_waits_for_a_slot_and_takes_the_first_that_is_freed():
    scheduler, requests = scheduler_with([2, 3, 4], slots=2)
    assert [step(scheduler) for _ in range(2)] == [([2, 3], 0), ([], 2)]
    scheduler.remove(requests[0])
    assert step(scheduler) == ([4], 1)


def test_the_newest_request_gives_up_its_pages_and_is_prefilled_again():
    scheduler, requests = scheduler_with([63, 10], pages=2, budget=128)
    assert [step(scheduler) for _ in range(3)] == [([63, 10], 0), ([], 2), ([], 1)]
    scheduler.remove(requests[0])
    assert step(scheduler) == ([12], 0)


def test_a_prompt_that_ends_a_page_waits_until_there_is_a_page_for_its_reply():
    scheduler, _ = scheduler_with([10, 64], pages=2, budget=128)
    assert [step(scheduler) for _ in range(2)] == [([10], 0), ([], 1)]


class Machine:
    """A model whose state is the tokens that it has read, and whose next token is their hash.

    A cycle keeps a random number of rows, and writes rubbish where the rest would go.
    """

    def __init__(self, capacity, rng):
        self.states, self.cache, self.carried, self.tables = {}, {}, {}, {}
        self.capacity, self.rng = capacity, rng

    def run(self, plan):
        """Each row's new tokens."""
        for source, target in plan.restores:
            self.states[target] = self.states[source]
        rows = []
        for index, row in enumerate(plan.rows):
            if row.pages:
                self.tables[row.slot] = [
                    *self.tables.get(row.slot, [])[: row.first_page],
                    *row.pages,
                ]
            row = replace(row, pages=self.tables[row.slot])
            if index >= len(plan.contexts):
                cached, token = self.carried[row.slot]
                row = replace(row, tokens=[token], cached=cached)
            rows.append(row)
        widths = [1] * len(plan.contexts) + [plan.width] * len(plan.generations)
        results = list(map(self.advance, rows, widths))
        for row, tokens in zip(rows, results, strict=True):
            state = self.states[row.slot]
            assert state == tuple(self.cache[row.pages[p // 64], p % 64] for p in range(len(state)))
            self.carried[row.slot] = len(state), tokens[-1]
        for row in rows[plan.unfinished :] if plan.draft_next else ():
            length = len(self.states[row.slot])
            for position in range(length, length + self.capacity.drafting.lookahead):
                self.cache[row.pages[position // 64], position % 64] = None
        assert max(Counter(index for index, _, _ in plan.snapshots).values(), default=0) <= 2
        for index, tokens, slot in plan.snapshots:
            self.states[slot] = self.states[rows[index].slot][: rows[index].cached + tokens]
        for source, target in plan.saves:
            self.states[target] = self.states[source]
        return results

    def advance(self, row, width):
        assert RESERVED not in (row.slot, *row.pages)
        state = self.states[row.slot] if row.cached else ()
        assert len(state) == row.cached
        state += tuple(row.tokens if width == 1 else row.tokens[:1])
        tokens, rubbish = [next_token(state)], ()
        for _ in range(self.rng.randrange(width)):
            if len(state) % 64 or not self.capacity.snapshots:
                state += (tokens[-1],)
                tokens.append(next_token(state))
        if width > 1:
            rubbish = (None,) * (width - len(tokens))
        for position, token in enumerate(state[row.cached :] + rubbish, row.cached):
            assert position < self.capacity.max_seq_len
            self.cache[row.pages[position // 64], position % 64] = token
        self.states[row.slot] = state
        return tokens


def next_token(tokens):
    return hash(tuple(tokens)) % 1000


def assert_accounted_for(scheduler, capacity):
    seqs = scheduler.running.values()
    slots = [seq.slot for seq in seqs]
    slots += [slot for seq in seqs for step in seq.pending for slot in step.snapshots.values()]
    slots += [*scheduler.slots.free, *scheduler.snapshots.free]
    assert sorted(slots) == list(range(1, 1 + capacity.slots + capacity.snapshots))
    pages = [*{page for seq in seqs for page in seq.pages}, *scheduler.pages.free]
    assert sorted(pages) == list(range(1, 1 + capacity.pages))


@pytest.mark.parametrize(
    "drafting", [None, Drafting(rows=8, lookahead=11, requests=3, threshold=4)]
)
@pytest.mark.parametrize("seed", range(24))
def test_under_random_load_every_row_finds_its_own_history_and_everything_is_freed(seed, drafting):
    rng = random.Random(seed)
    chunked, overlap, snapshots = seed % 2 == 0, seed % 8 < 6, (0, 2, 8)[seed % 3]
    budget = rng.choice([24 if drafting else 7, 70, 300]) if chunked else 200
    stages = (1, 1, 2, 3, 4)[seed % 5]
    capacity = Capacity(4, 6, 256, budget, snapshots, drafting)
    scheduler, machine = (
        Scheduler(capacity, Policy(stages, chunked, overlap, 50)),
        Machine(capacity, rng),
    )
    requests, steps = [], deque()

    def arrive():
        earlier = rng.choice(requests[-4:]).tokens if requests else []
        tokens = earlier[: rng.choice([0, 64, 150, 190])] + [rng.randrange(1000)] * rng.randint(
            0, 70
        )
        tokens = tokens[:200] or [1]
        max_len = min(len(tokens) + rng.randint(1, 100), capacity.max_seq_len)
        requests.append(make_request(tokens, max_len))
        scheduler.add(requests[-1])

    def land():
        for row, seq, tokens, is_sampled in steps.popleft():
            if scheduler.holds(seq):
                known = seq.request.tokens
                for token in tokens[: seq.request.max_len - len(known)] if is_sampled else ():
                    assert token == next_token(known)
                    known.append(token)
                scheduler.commit(seq, len(known) - 1 if is_sampled else row.end)
                if len(seq.request.tokens) == seq.request.max_len:
                    scheduler.remove(seq.request)

    while len(requests) < 30 or not scheduler.idle:
        if len(requests) < 30 and (scheduler.idle or rng.random() < 0.05):
            for _ in range(rng.choice([1, 1, 3])):
                arrive()
        plan, seqs = scheduler.schedule()
        assert seqs or steps
        assert sum(len(row.tokens) for row in plan.rows) <= capacity.max_num_tokens
        assert all(len(row.tokens) == plan.width and row.cached for row in plan.generations)
        if seqs:
            sampled = [row >= plan.unfinished for row in range(len(seqs))]
            steps.append(list(zip(plan.rows, seqs, machine.run(plan), sampled, strict=True)))
        if not seqs or len(steps) > stages:
            land()
        if rng.random() < 0.01 and not scheduler.idle:
            scheduler.remove(rng.choice([*scheduler.running, *scheduler.waiting]))
        assert_accounted_for(scheduler, capacity)
    assert_all_free(scheduler, capacity)
    assert scheduler.preemptions
    assert bool(scheduler.acceptance.accepted) == bool(drafting)
    if snapshots != 2:  # Two snapshots may all be evicted before any is used.
        assert any(request.cached_tokens for request in requests) == bool(snapshots)

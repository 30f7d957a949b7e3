import random

import pytest

from kimi_k3_vl.runner.plan import RESERVED, Limits
from kimi_k3_vl.runner.scheduler import Scheduler
from tests.runner.support import make_request


def scheduler_with(lengths, slots=4, pages=16, budget=64, chunked=True):
    scheduler = Scheduler(Limits(slots, pages, pages * 64, budget), chunked)
    requests = [make_request(range(length)) for length in lengths]
    for request in requests:
        scheduler.add(request)
    return scheduler, requests


def step(scheduler):
    """The lengths of the contexts, and the number of generation rows."""
    plan, ready = scheduler.schedule()
    for request in ready.values():
        request.tokens.append(0)
    return [len(row.tokens) for row in plan.contexts], len(plan.generations)


def test_a_long_prompt_is_chunked_into_what_generation_leaves_of_the_budget():
    scheduler, _ = scheduler_with([3, 20], budget=10)
    assert [step(scheduler) for _ in range(4)] == [([3, 7], 0), ([9], 1), ([4], 1), ([], 2)]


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
    scheduler, requests = scheduler_with([64, 10], pages=2, budget=128)
    assert [step(scheduler) for _ in range(2)] == [([64, 10], 0), ([], 1)]
    scheduler.remove(requests[0])
    assert step(scheduler) == ([11], 0)


@pytest.mark.parametrize("seed", range(20))
def test_under_random_load_every_row_finds_its_own_history_and_everything_is_freed(seed):
    rng = random.Random(seed)
    chunked, budget = seed % 2 == 0, rng.choice([4, 70, 300])
    scheduler = Scheduler(Limits(4, 5, 320, budget), chunked)
    arrivals = []
    for _ in range(30):
        length = rng.randint(1, 200 if chunked else min(budget, 200))
        tokens = [rng.getrandbits(30) for _ in range(length)]
        arrivals.append(make_request(tokens, max_len=length + rng.randint(1, 120)))
    states, cache = {}, {}
    while arrivals or not scheduler.idle:
        if arrivals and (scheduler.idle or rng.random() < 0.2):
            scheduler.add(arrivals.pop())
        plan, ready = scheduler.schedule()
        assert 0 < sum(len(row.tokens) for row in plan.rows) <= budget
        assert all(len(row.tokens) == 1 and row.cached for row in plan.generations)
        for row in plan.rows:
            assert RESERVED not in (row.slot, *row.pages)
            states[row.slot] = (states[row.slot] if row.cached else []) + row.tokens
            for position, token in enumerate(row.tokens, row.cached):
                cache[row.pages[position // 64], position % 64] = token
        for index, request in ready.items():
            row = plan.rows[index]
            paged = [cache[row.pages[p // 64], p % 64] for p in range(len(request.tokens))]
            assert states[row.slot] == paged == request.tokens
            request.tokens.append(rng.getrandbits(30))
            if len(request.tokens) == request.max_len:
                scheduler.remove(request)
        if rng.random() < 0.01 and not scheduler.idle:
            scheduler.remove(rng.choice([*scheduler.running, *scheduler.waiting]))
    assert sorted(scheduler.free_slots) == [1, 2, 3, 4]
    assert sorted(scheduler.free_pages) == [1, 2, 3, 4, 5]

"""What people who are waiting see: their turn in the steps, and the prefixes that they keep."""

import random

import pytest

from kimi_k3_vl import SamplingParams
from tests import oracle
from tests.runner import support
from tests.runner.support import assert_continues_as_the_oracle, fp32_llm, greedy, prompt_ids
from tests.server.support import complete, metrics, serving

SHORT, LONG = prompt_ids("tiny", "short"), prompt_ids("tiny", "long")
REUSE = {"enable_block_reuse": True}


def prefilled(plans):
    return sum(len(row.tokens) for plan in plans for row in plan.contexts)


def first_token_steps(llm, arrivals):
    """The step in which each prompt's first token is returned. One prompt arrives at each step."""
    engine, requests, firsts = llm.engine, [], {}
    for step in range(1000):
        if step < len(arrivals):
            requests += engine.prepare(arrivals[step], greedy(1))
            engine.add(requests[-1])
        firsts |= {request: step for request, _ in engine.step()}
        if len(firsts) == len(arrivals):
            return [firsts[request] for request in requests]


def test_a_short_request_is_not_held_behind_a_long_prompt():
    with fp32_llm(max_num_tokens=16) as llm:
        assert first_token_steps(llm, [LONG, SHORT]) == [11, 2]


def test_a_long_prompt_is_not_starved_by_a_stream_of_short_ones():
    with fp32_llm(max_num_tokens=16) as llm:
        first, *_ = first_token_steps(llm, [LONG[:40], *[LONG[:16]] * 14])
    assert first <= 10  # It has a quarter of each step.


def test_the_option_bounds_prompt_tokens_only_while_others_decode():
    with fp32_llm(max_prefill_tokens_while_decoding=20) as llm:
        engine, plans = llm.engine, support.record_plans(llm.engine)
        engine.add(*engine.prepare(LONG[:30], greedy(8)))
        engine.step()
        engine.add(*engine.prepare(LONG[:50], greedy(1)))
        while not engine.scheduler.idle:
            engine.step()
    assert [prefilled([plan]) for plan in plans if plan.contexts] == [30, 20, 20, 10]


@pytest.mark.parametrize("stages", [1, 2])
def test_prompts_that_arrive_together_prefill_their_prefix_once(stages):
    with fp32_llm(
        kv_cache_config=REUSE | {"max_tokens": 4096}, pipeline_parallel_size=stages
    ) as llm:
        support.fill_with_nan(llm.engine.worker)
        plans = support.record_plans(llm.engine)
        results = llm.generate([[*LONG[:135], 1], LONG, LONG[:70] + [2] * 9], greedy(2))
    assert prefilled(plans) == 136 + (150 - 128) + (79 - 64)
    assert_continues_as_the_oracle(results[1].outputs[0], "tiny", "long")


def test_the_choices_of_one_call_prefill_their_prompt_once_even_without_reuse():
    params = {"max_tokens": 2, "n": 3, "temperature": 1, "top_k": 1, "ignore_eos": True}
    with fp32_llm() as llm:
        plans = support.record_plans(llm.engine)
        result = llm.generate(LONG, SamplingParams(return_generation_logits=True, **params))
    assert prefilled(plans) == 150 + 2 * (150 - 128)
    for output in result.outputs:
        assert_continues_as_the_oracle(output, "tiny", "long")


def test_a_snapshot_inside_a_prompt_costs_no_step_and_a_hit_equals_a_cold_run():
    with fp32_llm(kv_cache_config=REUSE) as llm:
        plans = support.record_plans(llm.engine)
        cold, hit = (llm.generate(LONG, greedy(1)) for _ in range(2))
    assert [prefilled([plan]) for plan in plans] == [150, 22]
    logits = (result.outputs[0].generation_logits for result in (hit, cold))
    oracle.assert_rows_within(*logits, oracle.FP32_LIMIT)


def test_idle_conversations_keep_their_prefixes_however_small_the_batch():
    rng = random.Random(0)
    histories = [[rng.randrange(400) for _ in range(66)] for _ in range(6)]
    options = {"max_batch_size": 1, "max_seq_len": 256}
    with fp32_llm(kv_cache_config=REUSE | {"max_tokens": 2048}, **options) as llm:
        for turn in range(3):
            for history in histories:
                result = llm.generate(history, greedy(1))
                assert result.cached_tokens == 64 * turn
                history += [*result.outputs[0].token_ids, *[turn] * 63]


def test_the_metrics_count_each_miss_by_its_cause():
    def misses():
        found = metrics(client).items()
        return {k.split()[1]: n for k, n in found if k.startswith("kimi_k3_prefix_misses") and n}

    options = {"max_batch_size": 1, "kv_cache_config": REUSE | {"max_tokens": 192}}
    with fp32_llm(**options) as llm, serving(llm.engine) as client:
        for prompt in (LONG[:130], [*LONG[:70], 1], [3] * 130, LONG[:130]):
            complete(client, prompt=prompt, max_tokens=1)
        assert misses() == {"new_prompt": 2, "no_snapshot": 1, "pages_evicted": 1}

"""Pipeline stages through `LLM`, against the oracle. The tiny model has ten layers."""

import pytest
import torch

from kimi_k3_vl import LLM, SamplingParams
from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.runner.scheduler.output import SamplingMode, SchedulerOutput
from tests import oracle
from tests.oracle import drafters
from tests.runner import support
from tests.runner.support import assert_continues_as_the_oracle, fp32_llm, greedy, prompt_ids

SHORT, LONG = prompt_ids("tiny", "short"), prompt_ids("tiny", "long")
WANT = oracle.expected("tiny")
GREEDY, LONG_GREEDY = WANT["short.greedy_ids"].tolist(), WANT["long.greedy_ids"].tolist()


def staged(*partition, **options):
    llm = fp32_llm(pipeline_parallel_size=len(partition), pp_partition=list(partition), **options)
    support.fill_with_nan(llm.engine.worker)
    return llm


def assert_both_prompts_match(llm):
    names = "long", "short"
    results = llm.generate([prompt_ids("tiny", name) for name in names], [greedy(2), greedy(4)])
    for name, result in zip(names, results, strict=True):
        assert_continues_as_the_oracle(result.outputs[0], "tiny", name)
    support.assert_all_free(llm.engine.scheduler, llm.engine.capacity)


@pytest.mark.parametrize(
    "partition", [(1, 9), (4, 6), (9, 1), (3, 1, 6), (5, 3, 2), (2, 4, 1, 3), (1,) * 10], ids=str
)
def test_stages_match_the_oracle_wherever_the_cuts_fall(partition):
    with staged(*partition, max_num_tokens=97) as llm:
        assert_both_prompts_match(llm)


@pytest.mark.parametrize(("target", "stages"), [("tp8_moetp8ep1", 2), ("tp16_moetp16ep1", 3)])
def test_a_target_matches_the_oracle_at_the_default_cuts(target, stages):
    options = support.target_options(target) | {"pipeline_parallel_size": stages}
    with fp32_llm(max_num_tokens=101, **options) as llm:
        assert llm.engine.worker.name == target
        assert_both_prompts_match(llm)


def test_a_stage_holds_only_its_own_layers():
    with staged(3, 1, 6) as llm:
        stages = llm.engine.worker.stages
    kinds = [[isinstance(cache, KdaCache) for cache in stage.caches[0]] for stage in stages]
    assert kinds == [[True] * 3, [False], [True, True, True, False, True, False]]
    assert [len(stage.models[0].layers) for stage in stages] == [3, 1, 6]


def test_as_many_steps_are_in_flight_as_there_are_stages():
    with staged(3, 3, 4, max_num_tokens=16) as llm:
        plans = support.record_plans(llm.engine)
        llm.engine.add(*llm.engine.prepare(LONG, greedy(1)))
        llm.engine.step()
        assert [plan.contexts[0].cached for plan in plans] == [0, 16, 32]


def test_padded_graphs_on_every_stage_follow_their_requests():
    with staged(5, 5) as llm:
        support.fake_graph(llm.engine.worker, SchedulerOutput([], []).padded(3))
        results = llm.generate([SHORT, SHORT + GREEDY[:2], SHORT], [greedy(n) for n in (3, 5, 6)])
        assert llm.engine.worker.steps["graph"] and not llm.engine.worker.steps["decode"]
    assert results[1].outputs[0].token_ids == GREEDY[2:7]
    assert_continues_as_the_oracle(results[2].outputs[0], "tiny", "short")


def test_an_image_reaches_the_first_stage_in_chunks():
    images = {"image": sorted((oracle.HERE / "tiny").glob("image*.png"))}
    prompt = {"prompt_token_ids": prompt_ids("tiny", "image"), "multi_modal_data": images}
    with staged(2, 5, 3, max_num_tokens=13) as llm:
        assert_continues_as_the_oracle(llm.generate(prompt, greedy(3)).outputs[0], "tiny", "image")


def test_sampling_penalties_and_logprobs_are_those_of_one_stage():
    params = [
        SamplingParams(max_tokens=6, temperature=1.5, seed=1, logprobs=2, ignore_eos=True),
        SamplingParams(max_tokens=6, frequency_penalty=2, logprobs=2, ignore_eos=True),
    ]
    with fp32_llm() as plain, staged(3, 3, 4) as llm:
        pairs = zip(*(each.generate([SHORT] * 2, params) for each in (llm, plain)), strict=True)
    for got, want in ((a.outputs[0], b.outputs[0]) for a, b in pairs):
        assert got.token_ids == want.token_ids
        for ours, theirs in zip(got.logprobs, want.logprobs, strict=True):
            assert ours.top == pytest.approx(theirs.top, abs=1e-4)


def test_a_prompt_and_a_reply_are_reused_on_every_stage():
    with staged(4, 2, 4, kv_cache_config={"enable_block_reuse": True}) as llm:
        llm.generate(LONG[:70], greedy(1))
        (request,) = llm.engine.prepare(LONG[:125], greedy(5))
        request.constraint = support.Script(LONG[125:130])
        llm.run([request])
        result = llm.generate(LONG, greedy(2))
    assert (request.cached_tokens, result.cached_tokens) == (64, 128)
    assert_continues_as_the_oracle(result.outputs[0], "tiny", "long")


def test_a_request_that_is_preempted_in_flight_continues_as_if_undisturbed():
    with staged(5, 2, 3, kv_cache_config={"max_tokens": 256}) as llm:
        _, result = llm.generate([LONG[:60], LONG], [greedy(8), greedy(12)])
    assert llm.engine.scheduler.preemptions == 1
    assert_continues_as_the_oracle(result.outputs[0], "tiny", "long")


@pytest.mark.parametrize("steps", [1, 3, 5])
def test_a_slot_that_is_aborted_in_flight_serves_the_next_request(steps):
    with staged(3, 3, 4, max_num_tokens=64, max_batch_size=2) as llm:
        engine = llm.engine
        gone, kept = (engine.prepare(ids, greedy(8))[0] for ids in (LONG[:100], SHORT))
        engine.add(gone), engine.add(kept)
        for _ in range(steps):
            engine.step()
        engine.abort(gone)
        (heir,) = engine.prepare(SHORT, greedy(8))
        engine.add(heir)
        while not engine.scheduler.idle:
            engine.step()
        assert kept.tokens == heir.tokens == SHORT + GREEDY[:8]
        support.assert_all_free(engine.scheduler, engine.capacity)


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_every_stage_keeps_just_the_accepted_drafts_also_beside_a_prompt(
    tmp_path, monkeypatch, graphs
):
    drafter = drafters.fitted("dspark", oracle.HERE / "tiny", tmp_path)
    script = support.script_drafts(monkeypatch, 512)
    support.write_script(script, LONG + LONG_GREEDY, wrong={153, 155, 156, 161})
    script[12:28] = torch.tensor([token ^ (place in (3, 9)) for place, token in enumerate(GREEDY)])
    with staged(1, 3, 6, speculative_config=drafter, max_num_tokens=48) as llm:
        worker = llm.engine.worker
        for mode in SamplingMode if graphs else ():
            support.fake_graph(worker, SchedulerOutput([], [], width=8, mode=mode).padded(3))
        results = llm.generate([SHORT, LONG], greedy(16))
    assert worker.steps["mixed_cycle"] and bool(worker.steps["graph_cycle"]) == graphs
    for name, result in zip(("short", "long"), results, strict=True):
        assert_continues_as_the_oracle(result.outputs[0], "tiny", name)
        assert result.outputs[0].acceptance.length > 2


def test_loopback_runs_a_rank_of_each_stage():
    options = support.target_options("tp8_moetp8ep1") | {"pipeline_parallel_size": 2}
    options |= {"loopback": True, "load_format": "dummy", "dtype": "float32"}
    with LLM(oracle.HERE / "tiny", **support.SMALL_CACHE, **options) as llm:
        assert [list(stage.models) for stage in llm.engine.worker.stages] == [[0], [0]]
        assert llm.generate(LONG, greedy(2)).outputs[0].generation_logits.isfinite().all()

"""Prefix reuse, against the oracle's long prompt of 150 tokens."""

import math

import pytest
import torch
from PIL import Image

from kimi_k3_vl import LLM
from kimi_k3_vl.errors import GenerationError
from tests import oracle
from tests.chat.support import IMAGE
from tests.runner import support
from tests.runner.support import assert_continues_as_the_oracle, fp32_llm, greedy, prompt_ids

LONG = prompt_ids("tiny", "long")
REUSE = {"kv_cache_config": {"enable_block_reuse": True, "max_tokens": 4096}, "max_seq_len": 256}


@pytest.fixture
def llm():
    with fp32_llm(**REUSE) as llm:
        support.fill_with_nan(llm.engine.worker)
        yield llm
        support.assert_all_free(llm.engine.scheduler, llm.engine.capacity)


def cached(llm, prompt):
    return llm.generate(prompt, greedy(1)).cached_tokens


def assert_long_prompt_resumes_at(llm, length):
    plans = support.record_plans(llm.engine)
    result = llm.generate(LONG, greedy(2))
    assert result.cached_tokens == plans[0].contexts[0].cached == length
    assert_continues_as_the_oracle(result.outputs[0], "tiny", "long")


def run_script(llm, prompt, reply):
    (request,) = llm.engine.prepare(prompt, greedy(len(reply)))
    request.constraint = support.Script(reply)
    return llm.run([request])[request]


def test_pages_that_reach_further_than_a_snapshot_are_used_as_far_as_it_goes(llm):
    assert [cached(llm, LONG[:70]), cached(llm, LONG[:130] + [1] * 70)] == [0, 64]
    assert_long_prompt_resumes_at(llm, 64)
    assert_long_prompt_resumes_at(llm, 128)


def test_a_prompt_that_continues_a_reply_reuses_the_reply(llm):
    run_script(llm, LONG[:124], LONG[124:130])
    assert_long_prompt_resumes_at(llm, 128)


def test_a_shared_beginning_is_reused_by_the_third_request(llm):
    assert [cached(llm, LONG[:100] + [token] * 60) for token in (1, 2)] == [0, 0]
    assert_long_prompt_resumes_at(llm, 64)


def test_a_prompt_that_is_cached_whole_still_runs_its_last_token(llm):
    cached(llm, LONG)
    results = [llm.generate(LONG[:128], greedy(1)) for _ in range(2)]
    assert [result.cached_tokens for result in results] == [0, 64]
    logits = (result.outputs[0].generation_logits for result in results)
    oracle.assert_rows_within(*logits, oracle.FP32_LIMIT)


def test_what_gave_nan_is_never_reused(llm, monkeypatch):
    with monkeypatch.context() as patch:
        model = llm.engine.worker.last.models[0]
        patch.setattr(model, "embedding", torch.full_like(model.embedding, math.nan))
        with pytest.raises(GenerationError, match="not finite"):
            cached(llm, LONG)
    assert_long_prompt_resumes_at(llm, 0)


def test_images_that_differ_in_their_last_pixel_share_nothing(llm):
    def ask(image):
        prompt = {"prompt_token_ids": [IMAGE, *LONG[:70]], "multi_modal_data": {"image": image}}
        result = llm.generate(prompt, greedy(1))
        return result.cached_tokens, result.outputs[0].generation_logits

    first, second = (Image.new("RGB", (56, 56)) for _ in range(2))
    second.putpixel((55, 55), (0, 0, 255))
    counts, logits = zip(*map(ask, (first, second, second)), strict=True)
    assert counts == (0, 0, 64)
    oracle.assert_rows_within(logits[2], logits[1], oracle.FP32_LIMIT)
    assert oracle.row_errors(logits[0], logits[1]) > oracle.row_errors(logits[2], logits[1])


def test_a_target_resumes_on_all_its_ranks():
    with fp32_llm(**REUSE, **support.target_options("tp16_moetp4ep4")) as llm:
        cached(llm, LONG[:129])
        assert_long_prompt_resumes_at(llm, 128)


@pytest.mark.gpu
def test_on_a_gpu_a_snapshot_from_between_two_graphs_is_within_the_oracles_limits():
    long, want = prompt_ids("heads128", "long"), oracle.expected("heads128")["long.greedy_logits"]
    boundary = (len(long) - 1) // 64 * 64
    options = support.target_options("tp16_moetp4ep4") | REUSE
    with LLM(oracle.checkpoint("heads128"), max_batch_size=1, **options) as llm:
        support.fill_with_nan(llm.engine.worker)
        run_script(llm, long[: boundary - 3], [*long[boundary - 3 : boundary], 1, 1])
        assert llm.engine.worker.steps["graph"] == 4
        result = llm.generate(long, greedy(1))
    assert result.cached_tokens == boundary
    oracle.assert_rows_within(result.outputs[0].generation_logits, want[:1], 0.03)

"""Prompts and mixed steps, padded to their buckets and replayed in pieces on a GPU."""

import pytest
import torch

from kimi_k3_vl import LLM, SamplingParams
from kimi_k3_vl.ops.core import build
from kimi_k3_vl.runner.llm import CompletionOutput
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from tests import oracle
from tests.gates import gate
from tests.runner import support

pytestmark = pytest.mark.gpu

CASE = "heads128"
WANT = oracle.expected(CASE)
LONG = support.prompt_ids(CASE, "long")
AFTER = dict(zip(WANT["long.positions"].tolist(), WANT["long.logits"], strict=True))


@pytest.fixture(scope="module")
def llm():
    options = support.target_options("tp8_moetp8ep1") | support.SMALL_CACHE
    options |= {"pipeline_parallel_size": 2, "kv_cache_config": {"enable_block_reuse": True}}
    graphs = {"batch_sizes": [2], "num_tokens": [8, 32, 192], "enable_padding": True}
    with LLM(oracle.checkpoint(CASE), cuda_graph_config=graphs, **options) as llm:
        support.fill_with_nan(llm.engine.worker)
        yield llm


@pytest.mark.parametrize("chunk", [5, 23, 32, 64])
def test_any_chunking_is_within_the_oracles_limits_and_padding_touches_no_state(llm, chunk):
    worker, end = llm.engine.worker, 49
    support.fill_with_nan(worker)
    eager = worker.steps["prefill"]
    for start in range(0, end, chunk):
        row = ScheduledRequest(LONG[start : min(start + chunk, end)], start, 2, [2])
        logits = support.logits_of(worker, SchedulerOutput([row], []))
    assert worker.steps["prefill"] == eager
    oracle.assert_rows_within(logits[0], AFTER[end - 1], 0.03)
    support.assert_only_written(worker, 2)


def test_in_loopback_padding_rows_stay_finite_on_memory_full_of_nan():
    """Loopback adds a long step's padding rows to its real ones."""
    options = support.target_options("tp16_moetp4ep4") | support.SMALL_CACHE
    options |= {"loopback": True, "cuda_graph_config": {"batch_sizes": [1], "num_tokens": [192]}}
    poison = torch.full((1 << 26,), torch.nan, device="cuda")
    del poison
    with LLM(oracle.checkpoint(CASE), **options) as llm:
        for length in (140, 9):
            reply = llm.generate(LONG[:length], support.greedy(2)).outputs[0]
            assert reply.generation_logits.isfinite().all()
        assert llm.engine.worker.steps["prefill_graph"] == 2


def test_mixed_steps_and_a_hit_are_within_the_oracles_limits_and_load_nothing(llm, monkeypatch):
    monkeypatch.setattr(build, "build", None)
    engine, short = llm.engine, support.prompt_ids(CASE, "short")
    (decoding,) = engine.prepare(short, SamplingParams(max_tokens=64, ignore_eos=True))
    engine.add(decoding)
    for _ in range(4):
        engine.step()
    for cached in (0, 128):
        (request,) = engine.prepare(LONG, support.greedy(gate.TOKENS))
        engine.add(request)
        tokens = []
        while len(tokens) < gate.TOKENS:
            tokens += [token for each, token in engine.step() if each is request]
        reply = CompletionOutput.collect(0, request, tokens)
        assert request.cached_tokens == cached
        gate.compare(reply.token_ids, reply.generation_logits, CASE, "long", "bfloat16")
    engine.abort(decoding)
    assert engine.worker.steps["mixed_graph"] + engine.worker.steps["prefill_graph"] >= 3
    assert not engine.worker.steps["mixed"]

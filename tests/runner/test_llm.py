import logging
import sys

import pytest
import torch

from kimi_k3_vl import LLM, SamplingParams
from kimi_k3_vl.errors import ConfigError, GenerationError, RequestError
from kimi_k3_vl.ops.moe.situ import situ
from kimi_k3_vl.ops.spec.draft_attend import draft_attend
from tests import oracle
from tests.ops.core.first_start import assert_checked_at_start
from tests.oracle import drafters
from tests.runner import support
from tests.runner.support import assert_continues_as_the_oracle, fp32_llm, greedy, prompt_ids

SHORT, LONG = prompt_ids("tiny", "short"), prompt_ids("tiny", "long")
WANT = oracle.expected("tiny")
GREEDY = WANT["short.greedy_ids"].tolist()
EOS = 482


@pytest.fixture(scope="module")
def llm():
    with fp32_llm() as llm:
        yield llm


def reply(llm, prompt=SHORT, **params):
    return llm.generate(prompt, SamplingParams(**params)).outputs[0]


@pytest.mark.parametrize("chunk", [1, 37, 192])
def test_any_chunking_gives_the_oracles_logits_and_final_state(chunk):
    with fp32_llm(max_num_tokens=chunk, max_batch_size=1) as llm:
        assert_continues_as_the_oracle(llm.generate(LONG, greedy(1)).outputs[0], "tiny", "long")
        want = WANT["long.kda_state"]
        state = llm.engine.worker.last.caches[0][0].state[1, : len(want)]
        oracle.assert_rows_within(state.flatten(1), want.flatten(1), oracle.FP32_LIMIT)


def test_more_prompts_than_slots_come_back_in_order(llm):
    results = llm.generate([SHORT[:length] for length in range(1, 13)], greedy(1))
    logits = torch.cat([result.outputs[0].generation_logits for result in results])
    oracle.assert_rows_within(logits, WANT["short.logits"], oracle.FP32_LIMIT)


@pytest.mark.parametrize(("overlap", "resumed"), [(True, 154), (False, 155)])
def test_a_preempted_request_continues_as_if_undisturbed(overlap, resumed):
    with fp32_llm(
        kv_cache_config={"max_tokens": 256}, disable_overlap_scheduler=not overlap
    ) as llm:
        plans = support.record_plans(llm.engine)
        _, result = llm.generate([LONG[:60], LONG], [greedy(8), greedy(16)])
    assert [len(row.tokens) for plan in plans for row in plan.contexts] == [60, 150, resumed]
    assert_continues_as_the_oracle(result.outputs[0], "tiny", "long")


def test_a_preempted_request_keeps_its_draws_and_its_penalties():
    params = SamplingParams(max_tokens=10, temperature=2, seed=3, frequency_penalty=1)
    with fp32_llm(kv_cache_config={"max_tokens": 256}) as llm:
        alone = llm.generate(LONG, params).outputs[0].token_ids
        _, result = llm.generate([LONG[:60], LONG], [greedy(8), params])
    assert llm.engine.scheduler.preemptions == 1
    assert result.outputs[0].token_ids == alone


def test_a_step_is_started_before_the_token_that_it_continues_has_reached_the_host():
    with fp32_llm() as llm:
        engine, plans = llm.engine, support.record_plans(llm.engine)
        engine.add(engine.prepare(SHORT, greedy(3))[0])
        returned = [[token.id for _, token in engine.step()] for _ in range(4)]
    assert returned == [[], *([token] for token in GREEDY[:3])]
    assert [plan.rows[0].tokens for plan in plans] == [SHORT, [0], [0]]


@pytest.mark.parametrize(
    "prompt", [tuple(SHORT), torch.tensor(SHORT), {"prompt_token_ids": SHORT}], ids=type
)
def test_a_prompt_may_come_in_any_of_its_forms(llm, prompt):
    assert reply(llm, prompt, max_tokens=1).token_ids == GREEDY[:1]
    assert llm.generate([prompt], greedy(1))[0].prompt_token_ids == SHORT


def test_a_stop_id_ends_the_reply_and_is_reported(llm):
    output = reply(llm, stop_token_ids=[GREEDY[2]])
    assert output.token_ids == GREEDY[:3]
    assert (output.finish_reason, output.stop_reason) == ("stop", GREEDY[2])


def test_the_end_token_stops_a_reply_unless_it_is_ignored_or_too_early(llm):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 4}
    assert reply(llm, **eager).token_ids == [EOS]
    assert reply(llm, ignore_eos=True, **eager).token_ids == [EOS] * 4
    assert reply(llm, min_tokens=2, **eager).token_ids == [*GREEDY[:2], EOS]


def test_a_reply_ends_where_the_context_does(llm):
    output = reply(llm, (LONG * 2)[:190], max_tokens=None, ignore_eos=True)
    assert (len(output.token_ids), output.finish_reason) == (2, "length")


def test_a_seed_repeats_its_choices_and_they_differ_from_each_other(llm):
    def choices(seed):
        params = SamplingParams(max_tokens=3, temperature=2, n=3, seed=seed)
        return [tuple(output.token_ids) for output in llm.generate(SHORT, params).outputs]

    assert choices(1) == choices(1)
    assert len({*choices(1), *choices(2)}) == 6


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "empty"),
        ("hello", {}, "no tokenizer"),
        ([1, 512], {}, "token id 512, outside 0 to 511"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "must hold token ids"),
        (None, {}, "must hold token ids"),
        ([1] * 192, {}, "192 tokens, but max_seq_len is 192"),
        ({"text": "a"}, {}, "prompt or prompt_token_ids"),
        ([1], {"logit_bias": {512: 1}}, "logit_bias has token id 512"),
        ([1], {"stop": "."}, "use stop_token_ids"),
        ([1], {"min_tokens": 33}, "min_tokens must be at most 32"),
    ],
)
def test_a_bad_request_is_refused_before_its_batch_is_queued(llm, prompt, params, message):
    with pytest.raises(RequestError, match=message):
        llm.generate([SHORT, prompt], SamplingParams(**params))
    assert llm.engine.scheduler.idle


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"modeling_v2": "require"}, "tensor_parallel_size is 1"),
        ({"pipeline_parallel_size": 11}, "pipeline_parallel_size is 11"),
        ({"pipeline_parallel_size": 2, "pp_partition": [4, 5]}, "pp_partition"),
        ({"pipeline_parallel_size": 2, "pp_partition": [10]}, "pp_partition"),
        ({"kv_cache_config": {"dtype": "nvfp4"}}, "kv_cache_config.dtype is nvfp4"),
        ({"max_seq_len": 1 << 21}, "max_position_embeddings is 1048576"),
        ({"tokenizer": oracle.HERE}, "has no tiktoken.model"),
        ({"max_beam_width": 2}, "max_beam_width"),
    ],
)
def test_what_cannot_run_is_refused_before_any_weight_is_read(options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(oracle.HERE / "tiny", dtype="float32", **options)  # this folder has no weights


@pytest.mark.gpu
@pytest.mark.parametrize("op", [situ, draft_attend], ids=["the model's", "the drafter's"])
def test_a_kernel_that_has_not_run_on_this_gpu_is_checked_at_the_start(op, monkeypatch, tmp_path):
    drafter = drafters.fitted("dspark", oracle.HERE / "heads128", tmp_path)
    options = {"modeling_v2": "off", "tensor_parallel_size": 2, "cuda_graph_config": None}
    options |= {"speculative_config": drafter, **support.SMALL_CACHE}
    folder = oracle.checkpoint("heads128")
    assert_checked_at_start(op, lambda: LLM(folder, **options).shutdown(), monkeypatch, tmp_path)


def test_without_chunking_a_prompt_must_fit_one_step():
    with fp32_llm(max_num_tokens=12, enable_chunked_prefill=False) as llm:
        assert reply(llm, max_tokens=1).token_ids == GREEDY[:1]
        with pytest.raises(RequestError, match="13 tokens, but max_num_tokens is 12"):
            llm.generate([*SHORT, 1])


def test_dummy_weights_need_only_a_config_and_the_log_says_what_runs(caplog):
    options = {"load_format": "dummy", "modeling_v2": "off", "dtype": "float32"}
    with caplog.at_level(logging.INFO), LLM(oracle.HERE / "tiny", **options) as llm:
        assert llm.generate(SHORT, greedy(2)).outputs[0].generation_logits.isfinite().all()
    assert "target generic on cpu in float32, 1 rank, running torch references" in caplog.text
    assert "mpi4py.MPI" not in sys.modules


def test_an_engine_refuses_work_after_a_failed_step_and_after_shutdown():
    with fp32_llm(tensor_parallel_size=2) as llm:
        llm.engine.worker.last.models[1].forward = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError, match="rank 1"):
            llm.generate(SHORT)
        with pytest.raises(GenerationError, match="failed in an earlier step"):
            llm.generate(SHORT)
    with pytest.raises(GenerationError, match="shut down"):
        llm.generate(SHORT)


def test_a_request_whose_state_turns_nan_fails_alone(llm):
    engine = llm.engine
    requests = [engine.prepare(SHORT, greedy(3))[0] for _ in range(2)]
    for request in requests:
        engine.add(request)
    engine.step()
    slot = engine.scheduler.running[requests[0]].slot
    next(support.request_memory(engine.worker))[slot - 1] = torch.nan
    results = [result for _ in range(3) for result in engine.step()]
    first, error = (result for request, result in results if request is requests[0])
    assert first.id == GREEDY[0] and "not finite" in str(error)
    assert requests[1].tokens == SHORT + GREEDY[:3]
    support.assert_all_free(engine.scheduler, engine.capacity)
    assert_continues_as_the_oracle(llm.generate(SHORT, greedy(2)).outputs[0], "tiny", "short")

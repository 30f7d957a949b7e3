"""Every model, through `LLM` in fp32, against what Moonshot's own code computes."""

import pytest

from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from tests import oracle
from tests.runner import support
from tests.runner.support import assert_continues_as_the_oracle, greedy, prompt_ids


@pytest.fixture(scope="module", params=["tiny", "heads128"])
def case(request):
    return request.param


@pytest.fixture(scope="module", params=["generic", *support.TARGETS])
def llm(request, case):
    options = {} if request.param == "generic" else support.target_options(request.param)
    with support.fp32_llm(case, max_num_tokens=79, **options) as llm:
        assert llm.engine.worker.name == request.param
        yield llm


def test_chunked_and_mixed_batches_on_memory_full_of_nan_match_the_oracle(llm, case):
    support.fill_with_nan(llm.engine.worker)
    short, long = prompt_ids(case, "short"), prompt_ids(case, "long")
    results = llm.generate([short, long], [greedy(8), greedy(3)])
    for name, result in zip(["short", "long"], results, strict=True):
        assert_continues_as_the_oracle(result.outputs[0], case, name)


def test_a_first_chunk_of_one_token_starts_from_zero_and_padding_touches_nothing(llm, case):
    worker, ids = llm.engine.worker, prompt_ids(case, "short")
    support.fill_with_nan(worker)
    first = support.logits_of(worker, SchedulerOutput([ScheduledRequest(ids[:1], 0, 2, [2])], []))
    second = support.logits_of(
        worker, SchedulerOutput([], [ScheduledRequest(ids[1:2], 1, 2, [2])]).padded(3)
    )
    want = oracle.expected(case)["short.logits"]
    oracle.assert_rows_within(first[0], want[0], oracle.FP32_LIMIT)
    oracle.assert_rows_within(second[0], want[1], oracle.FP32_LIMIT)
    support.assert_only_written(worker, 2)

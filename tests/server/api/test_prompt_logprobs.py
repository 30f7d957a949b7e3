"""Prompt logprobs against the oracle, through `LLM` and over HTTP."""

import pytest

from kimi_k3_vl import SamplingParams
from tests import oracle
from tests.runner.support import fp32_llm, prompt_ids
from tests.server.support import complete, serving, stream

WANT = oracle.expected("tiny")
SHORT = prompt_ids("tiny", "short")
# The oracle has logits at some positions of the long prompt, and at each of its continuation's.
LONG = prompt_ids("tiny", "long") + WANT["long.greedy_ids"].tolist()
LOGITS = {
    tuple(SHORT): dict(enumerate(WANT["short.logits"][:-1])),
    tuple(LONG): dict(zip(WANT["long.positions"].tolist(), WANT["long.logits"], strict=True))
    | dict(enumerate(WANT["long.greedy_logits"], len(WANT["long.input_ids"]) - 1)),
}
LAYOUTS = {
    "one stage": {},
    "two stages of two ranks": {"pipeline_parallel_size": 2, "tensor_parallel_size": 2},
}


@pytest.fixture(scope="module", params=LAYOUTS)
def llm(request):
    """It prefills in chunks, and has the long prompt's first two pages in its cache."""
    options = {"max_num_tokens": 53, "kv_cache_config": {"enable_block_reuse": True}}
    with fp32_llm(**options, **LAYOUTS[request.param]) as llm:
        results = [llm.generate(LONG, SamplingParams(max_tokens=1)) for _ in range(2)]
        assert [result.cached_tokens for result in results] == [0, 128]
        yield llm


def assert_as_the_oracle(prompt, chosen, tops):
    """Both have an entry for each token after the first. A top maps ids to logprobs."""
    assert len(chosen) == len(tops) == len(prompt) - 1
    for position, logits in LOGITS[tuple(prompt)].items():
        want = logits.double().log_softmax(0)
        assert chosen[position] == pytest.approx(float(want[prompt[position + 1]]), abs=1e-4)
        best = {token: float(want[token]) for token in want.topk(3).indices.tolist()}
        assert {token: tops[position][token] for token in best} == pytest.approx(best, abs=1e-4)


def test_llm_scores_a_mixed_batch_and_then_continues_it(llm):
    params = [SamplingParams(prompt_logprobs=3, max_tokens=count) for count in (0, 2)]
    long, short = llm.generate([LONG, SHORT], params)
    for prompt, result in ((LONG, long), (SHORT, short)):
        scores = result.prompt_logprobs
        assert_as_the_oracle(prompt, [s.chosen for s in scores], [s.top for s in scores])
    assert (long.outputs[0].token_ids, long.outputs[0].finish_reason) == ([], "length")
    assert short.outputs[0].token_ids == WANT["short.greedy_ids"][:2].tolist()


def test_http_scores_with_echo_and_with_prompt_logprobs(llm):
    with serving(llm.engine) as client:
        body = complete(client, prompt=LONG, max_tokens=0, echo=True, logprobs=3, prompt_logprobs=3)
        chunks = stream(client, prompt=SHORT, max_tokens=2, echo=True, logprobs=3)
    assert body["usage"]["completion_tokens"] == 0
    first, *entries = body["choices"][0]["prompt_logprobs"]
    tops = [{int(token): e["logprob"] for token, e in entry.items()} for entry in entries]
    assert first is None
    assert_as_the_oracle(LONG, [top[t] for top, t in zip(tops, LONG[1:], strict=True)], tops)

    for prompt, replies, generated in ((LONG, [body], 0), (SHORT, chunks, 2)):
        chosen, tops = (
            [value for reply in replies for value in reply["choices"][0]["logprobs"][key]]
            for key in ("token_logprobs", "top_logprobs")
        )
        assert (chosen[0], tops[0], len(chosen)) == (None, None, len(prompt) + generated)
        tops = [{int(k.removeprefix("token_id:")): v for k, v in t.items()} for t in tops[1:]]
        assert_as_the_oracle(prompt, chosen[1 : len(prompt)], tops[: len(prompt) - 1])

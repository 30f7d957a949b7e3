"""The buffers that graphs replay from. Here a replay runs the batch that was captured."""

from collections import Counter

from kimi_k3_vl.runner.llm import CompletionOutput
from kimi_k3_vl.runner.scheduler.output import SchedulerOutput
from tests import oracle
from tests.runner import support
from tests.runner.support import assert_continues_as_the_oracle, fp32_llm, greedy, prompt_ids


def test_padded_replays_follow_their_requests_as_rows_move_and_pages_are_added():
    short, long = prompt_ids("tiny", "short"), prompt_ids("tiny", "long")
    with fp32_llm() as llm:
        support.fake_graph(llm.engine.worker, SchedulerOutput([], []).padded(4))
        support.fill_with_nan(llm.engine.worker)
        plain = [llm.engine.prepare(short, greedy(count))[0] for count in (2, 8)]
        (led,) = llm.engine.prepare(long[:126], greedy(5))
        led.constraint = support.Script(long[126:131])
        tokens = llm.run([plain[0], led, plain[1]])
        assert +Counter(llm.engine.worker.steps) == {"graph": 7, "prefill": 1}
        whole = llm.generate(long[:130], greedy(1)).outputs[0].generation_logits[0]
    for request in plain:
        output = CompletionOutput.collect(0, request, tokens[request])
        assert_continues_as_the_oracle(output, "tiny", "short")
    oracle.assert_rows_within(tokens[led][-1].logits, whole, oracle.FP32_LIMIT)


def test_a_page_table_is_uploaded_only_where_it_has_changed():
    with fp32_llm(max_seq_len=256) as llm:
        plans = support.record_plans(llm.engine)
        llm.generate([1] * 126, greedy(5))
    updates = [(row.first_page, len(row.pages)) for plan in plans for row in plan.rows if row.pages]
    assert (len(plans), updates) == (5, [(0, 2), (2, 1)])

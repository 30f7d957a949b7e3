"""The buffers that graphs replay from. Here a replay runs the batch that was captured."""

import torch

from kimi_k3_vl.runner.executor import inputs
from kimi_k3_vl.runner.llm import CompletionOutput
from kimi_k3_vl.runner.scheduler.output import Capacity, ScheduledRequest, SchedulerOutput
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
        assert llm.engine.worker.steps == {"graph": 7, "decode": 0, "prefill": 1, "mixed": 0}
        whole = llm.generate(long[:130], greedy(1)).outputs[0].generation_logits[0]
    for request in plain:
        output = CompletionOutput.collect(0, request, tokens[request])
        assert_continues_as_the_oracle(output, "tiny", "short")
    oracle.assert_rows_within(tokens[led][-1].logits, whole, oracle.FP32_LIMIT)


def test_a_page_table_is_uploaded_only_where_it_has_changed(monkeypatch):
    buffers = inputs.Inputs(Capacity(2, 9, 256, 2), page_stride=3, device=torch.device("cpu"))
    uploads, staged = [], inputs.staged
    monkeypatch.setattr(inputs, "staged", lambda *args: uploads.append(args[0]) or staged(*args))

    def load(*tables):
        uploads.clear()
        batch = buffers.load(
            SchedulerOutput([], [ScheduledRequest([7], 0, 1, pages) for pages in tables])
        )
        for row, pages in zip(batch.page_table.tolist(), tables, strict=True):
            assert row[: len(pages)] == [3 * page for page in pages]
        return uploads[1:]

    assert load([1, 2], [5]) == [[3, 6], [15]]
    assert load([1, 2], [5]) == []
    assert load([1, 2, 4], [5]) == [[12]]
    assert load([5]) == [[15]]

"""How busy the engine keeps its stages, on a simulated clock."""

from functools import partial

import pytest
import torch

from kimi_k3_vl.layers.output import LmHead, ModelOutput
from tests.runner.support import fp32_llm, greedy

HOST = 0.03  # The host takes this long to make a step, where a decode step takes 1 on a stage.


class Clock:
    """Times the steps that an engine really submits, launches and waits for.

    A stage takes its steps in order. A step starts on it when the host has submitted it, the stage
    before has finished it, and the last stage has sampled the tokens that it continues.
    """

    def __init__(self, engine, stages):
        self.now, self.spans = 0.0, [[] for _ in range(stages)]
        self._sampled_at, self._ends = {}, {}
        submit, process = engine.worker.submit, engine._process_outputs
        engine.worker.submit = lambda plan, *rest: self._submit(plan) or submit(plan, *rest)

        def wait_and_process():
            if engine._inflight:
                self.now = max(self.now, self._ends[id(engine._inflight.plan)][0])
            process()

        engine._process_outputs = wait_and_process

    def _submit(self, plan):
        if not plan.rows:
            return
        self.now += HOST
        ready = max([self.now, *(self._sampled_at[row.slot] for row in plan.generations)])
        for spans in self.spans:
            start = max([ready, *(end for _, end in spans[-1:])])
            ready = start + 1 + plan.num_tokens / 100
            spans.append((start, ready))
        self._sampled_at |= dict.fromkeys((row.slot for row in plan.sampled), ready)
        self._ends[id(plan)] = ready, plan

    def busy(self):
        """Each stage's share of the whole run."""
        whole = self.spans[-1][-1][1]
        return [sum(end - start for start, end in spans) / whole for spans in self.spans]


def busy(stages, prompts, reply):
    options = {"pipeline_parallel_size": stages, "max_num_tokens": 64, "max_batch_size": 8}
    with fp32_llm(max_seq_len=2048, **options) as llm:
        for stage in llm.engine.worker.stages:
            stage.forward = partial(without_layers, stage, llm.engine.worker.deployment)
        clock = Clock(llm.engine, stages)
        llm.generate(prompts, greedy(reply))
    return clock.busy()


def without_layers(runner, deployment, batch, caches):
    """Only the order of the steps matters here, so this stands in for the forward pass."""
    model, hidden = runner.models[0], torch.ones(batch.num_tokens, deployment.config.hidden_size)
    if not runner.stage.is_last:
        hidden = hidden.expand(deployment.boundary_planes(runner.stage.layers.stop), -1, -1)
    return {0: ModelOutput(hidden, model.no_rows, LmHead(model.head, len(model.head), model.comm))}


@pytest.mark.parametrize(("stages", "requests"), [(2, 2), (2, 3), (2, 8), (4, 4), (4, 7)])
def test_decoding_requests_keep_every_stage_busy(stages, requests):
    assert min(busy(stages, [[n] * 3 for n in range(requests)], 48)) >= 0.9


@pytest.mark.parametrize("stages", [2, 4])
def test_the_chunks_of_one_long_prompt_keep_every_stage_busy(stages):
    assert min(busy(stages, [[1] * 2040], 1)) >= 0.9


def test_one_decoding_request_uses_a_stage_at_a_time():
    assert busy(2, [[1] * 3], 48) == pytest.approx([0.5, 0.5], abs=0.02)

"""Every target over HTTP, with 16 ranks on the real kernels in CUDA graphs."""

import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from kimi_k3_vl import LLM
from kimi_k3_vl.ops.core.op import all_ops
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from tests import oracle
from tests.runner import support
from tests.server.support import complete, serving

pytestmark = pytest.mark.gpu

CASE = "heads128"
WANT = oracle.expected(CASE)
KERNELS = ("gemv", "kda_decode", "mla_attend", "experts_up", "attn_res")


@pytest.fixture(scope="module", params=support.TARGETS)
def engine(request):
    options = support.target_options(request.param) | support.SMALL_CACHE
    options["pipeline_parallel_size"] = 16 // options["tensor_parallel_size"]
    graphs = {"batch_sizes": [1, 4], "num_tokens": [], "enable_padding": True}
    with LLM(oracle.checkpoint(CASE), cuda_graph_config=graphs, **options) as llm:
        assert llm.engine.worker.name == request.param
        yield llm.engine


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine) as client:
        yield client


@pytest.fixture
def replays(monkeypatch):
    """Grows by one entry for each graph that is replayed."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (seen.append(1), replay(g))[1])
    return seen


class Forced:
    """Records the logits that the sampler is given, and makes it choose the oracle's tokens."""

    def __init__(self, name):
        self.tokens, self.rows = WANT[f"{name}.greedy_ids"].tolist(), []

    def mask(self, logits):
        token = self.tokens[len(self.rows)]
        self.rows.append(logits.to("cpu", copy=True))
        logits.fill_(-math.inf)[token] = 0

    def advance(self, token):
        assert token == self.tokens[len(self.rows) - 1]


def forced_logits(engine, client, names):
    """[prompts, 16, vocab] for the oracle's prompts, sent in one HTTP request."""
    constraints, add = [Forced(name) for name in names], engine.add
    remaining = iter(constraints)

    def add_forced(request):
        request.constraint = next(remaining)
        add(request)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "add", add_forced)
        prompts = [support.prompt_ids(CASE, name) for name in names]
        body = complete(client, prompt=prompts, max_tokens=16, ignore_eos=True)
    assert [choice["token_ids"] for choice in body["choices"]] == [c.tokens for c in constraints]
    return torch.stack([torch.stack(constraint.rows) for constraint in constraints])


@pytest.mark.parametrize("names", [["short"], ["long", "short"]], ids=["alone", "padded"])
def test_replies_from_graphs_on_memory_full_of_nan_are_within_the_oracles_limits(
    engine, client, replays, names
):
    support.fill_with_nan(engine.worker)
    logits = forced_logits(engine, client, names)
    stages = len(engine.worker.stages)
    assert len(replays) == 15 * stages * min(stages, len(names))
    for name, rows in zip(names, logits, strict=True):
        want = WANT[f"{name}.greedy_logits"]
        oracle.assert_rows_within(rows[0], want[0], 0.03)
        oracle.assert_rows_within(rows, want, 0.30, median=0.02)


def test_sampling_between_overlapped_graphs_gives_the_tokens_of_steps_that_wait(
    engine, client, monkeypatch
):
    def replies():
        prompt = support.prompt_ids(CASE, "short")
        fixed = {"prompt": prompt, "max_tokens": 8, "ignore_eos": True, "seed": 1, "n": 2}
        fields = {}, {"temperature": 2}, {"temperature": 2, "top_p": 0.9, "frequency_penalty": 1}
        bodies = [complete(client, logprobs=1, **fixed, **each) for each in fields]
        return [[choice["token_ids"] for choice in body["choices"]] for body in bodies]

    overlapped = replies()
    waiting = engine.options.model_copy(update={"disable_overlap_scheduler": True})
    monkeypatch.setattr(engine, "options", waiting)
    assert overlapped == replies()
    assert overlapped[1][0] != overlapped[1][1]


def test_a_served_decode_step_is_one_graph_of_kernels(engine, client, replays):
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        # The prompt is too long for a small step, so its prefill launches no decode attention.
        complete(client, prompt=support.prompt_ids(CASE, "short"), max_tokens=2, ignore_eos=True)
    names = {event.name for event in profiler.events()}
    assert len(replays) == len(engine.worker.stages)
    assert [kernel for kernel in KERNELS if not any(kernel in name for name in names)] == []


def test_no_reference_runs_in_a_decode_step(engine, monkeypatch, replays):
    def refuse(*args, **kwargs):
        raise AssertionError("a reference ran")

    worker, ids = engine.worker, support.prompt_ids(CASE, "short")
    support.logits_of(worker, SchedulerOutput([ScheduledRequest(ids[:10], 0, 1, [1])], []))
    ops = all_ops()
    assert len(ops) >= len(KERNELS)
    for op in ops:
        monkeypatch.setattr(type(op), "reference", refuse)
    # A replay runs no Python, so this takes the step as the capture did.
    for stage in worker.stages:
        monkeypatch.setattr(stage, "graphs", None)
    logits = support.logits_of(
        worker, SchedulerOutput([], [ScheduledRequest(ids[10:11], 10, 1, [1])])
    )
    assert not replays
    oracle.assert_rows_within(logits[0], WANT["short.logits"][10], 0.03)


def test_a_graphs_padding_rows_touch_no_state_of_any_request(engine, replays):
    worker, ids = engine.worker, support.prompt_ids(CASE, "short")
    support.fill_with_nan(worker)
    rows = [
        support.logits_of(worker, SchedulerOutput([ScheduledRequest(ids[:1], 0, 2, [2])], []))[
            0
        ].clone()
    ]
    for cached in range(1, len(ids)):
        plan = SchedulerOutput([], [ScheduledRequest([ids[cached]], cached, 2, [2])])
        rows.append(
            support.logits_of(worker, plan.padded(2))[0].clone()
        )  # the graph of 4 adds two more
    assert len(replays) == (len(ids) - 1) * len(worker.stages)
    oracle.assert_rows_within(torch.stack(rows), WANT["short.logits"], 0.03, median=0.02)
    support.assert_only_written(worker, 2)

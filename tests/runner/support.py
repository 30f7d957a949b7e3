"""What the tests of the runner and the server share."""

import math
from functools import partial

import torch

from kimi_k3_vl import LLM, SamplingParams
from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.layers.drafter import Drafter
from kimi_k3_vl.runner.executor.last_stage import Sampling
from kimi_k3_vl.runner.request import Request
from kimi_k3_vl.runner.sampling.sampler import choose
from kimi_k3_vl.runner.scheduler.output import RESERVED
from tests import oracle

TARGETS = {"tp16_moetp4ep4": (4, 4), "tp16_moetp16ep1": (16, 1), "tp8_moetp8ep1": (8, 1)}
SMALL_CACHE = {"max_batch_size": 4, "max_seq_len": 192}


def target_options(name):
    moe_tp, moe_ep = TARGETS[name]
    return {
        "modeling_v2": "require",
        "tensor_parallel_size": moe_tp * moe_ep,
        "moe_tensor_parallel_size": moe_tp,
        "moe_expert_parallel_size": moe_ep,
    }


def fp32_llm(case="tiny", **options):
    defaults = {"dtype": "float32", "modeling_v2": "off", **SMALL_CACHE}
    return LLM(oracle.checkpoint(case), **defaults | options)


def greedy(max_tokens):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, return_generation_logits=True)


def prompt_ids(case, name):
    return oracle.expected(case)[f"{name}.input_ids"].tolist()


def assert_continues_as_the_oracle(output, case, name):
    want, count = oracle.expected(case), len(output.token_ids)
    assert output.token_ids == want[f"{name}.greedy_ids"][:count].tolist()
    logits = want[f"{name}.greedy_logits"][:count]
    oracle.assert_rows_within(output.generation_logits, logits, oracle.FP32_LIMIT)


def make_request(tokens, max_len=1 << 20, end_ids=(), **params):
    params = SamplingParams(**params)
    return Request(list(tokens), len(tokens), max_len, params, frozenset(end_ids), str(params.seed))


class Script:
    """A constraint that makes a request generate the given tokens."""

    def __init__(self, tokens):
        self.tokens = list(tokens)

    def mask(self, logits):
        logits[self.tokens[0]] += 1000

    def advance(self, token):
        del self.tokens[0]

    def fork(self):
        return Script(self.tokens)


def script_drafts(monkeypatch, length, device="cpu"):
    """Drafters still run, but propose `script[position]`. Returns the script, to be filled in.

    It is read on the device, so it also steers graphs that are captured after this call.
    """
    script, draft = torch.zeros(length, dtype=torch.int32, device=device), Drafter.draft

    def scripted(self, anchors, cache, rows):
        ids = draft(self, anchors, cache, rows)
        ids[:, 1:] = script[rows.starts[:, None] + torch.arange(1, ids.shape[1], device=device)]
        return ids

    monkeypatch.setattr(Drafter, "draft", scripted)
    return script


def write_script(script, tokens, wrong=()):
    """The right tokens, except at the positions in `wrong`."""
    spoilt = [token ^ (position in wrong) for position, token in enumerate(tokens)]
    script[: len(tokens)] = script.new_tensor(spoilt)


def assert_all_free(scheduler, capacity):
    pools = scheduler.slots, scheduler.snapshots, scheduler.pages
    assert scheduler.idle
    assert [len(pool.free) for pool in pools] == [
        capacity.slots,
        capacity.snapshots,
        capacity.pages,
    ]


def record_plans(engine):
    """Grows by each step that is submitted."""
    plans, submit = [], engine.worker.submit
    engine.worker.submit = lambda plan, *rest: plans.append(plan) or submit(plan, *rest)
    return plans


def logits_of(worker, plan):
    """Runs a step without a scheduler."""
    output = worker.execute(plan, None, Sampling(lambda logits, _: choose(logits, [])))
    return output.choice.logits[: len(plan.rows)].clone()


class FakeGraphs:
    """For a CPU. A replay runs the batch that was captured, from the same buffers."""

    def __init__(self):
        self.work = {}

    def sizes(self, kind):
        return sorted(size for each, size in self.work if each == kind)

    def replay(self, kind, size):
        return self.work[kind, size]()


def fake_graph(worker, plan):
    for stage in worker.stages:
        stage.graphs = stage.graphs or FakeGraphs()
        batch = stage.inputs.load(plan, whole_table=True)
        stage.graphs.work[stage._kind(plan), len(plan.generations)] = partial(
            stage._eager, plan, batch
        )


def request_memory(worker):
    """Views of every slot and page of every rank, except the reserved ones."""
    for caches in (each for stage in worker.stages for each in stage.caches.values()):
        for cache in caches:
            if isinstance(cache, KdaCache):
                yield from (cache.state[RESERVED + 1 :], cache.conv[RESERVED + 1 :])
            elif cache.page_offset == 0:
                yield cache.pages.unflatten(0, (1 + worker.capacity.pages, -1))[RESERVED + 1 :]
        if caches.draft.pages.numel():
            yield caches.draft.pages[RESERVED + 1 :]


def fill_with_nan(worker):
    for pool in request_memory(worker):
        pool.fill_(math.nan)


def assert_only_written(worker, index):
    """After `fill_with_nan`: slot `index` and page `index` were written, and no others."""
    for pool in request_memory(worker):
        written = ~torch.isnan(pool).flatten(1).all(1)
        assert (written.nonzero().flatten() + 1).tolist() == [index]

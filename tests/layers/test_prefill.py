"""Long steps: every chunking, the storage that they reuse, and KDA's chunks at their extremes."""

import dataclasses
import functools
import itertools

import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.config.deployment import Mapping
from kimi_k3_vl.distributed import sequence_parallel
from kimi_k3_vl.layers import mla, moe
from kimi_k3_vl.layers.attn_res import AuxLayers
from kimi_k3_vl.ops.core.op import RandomInputs
from kimi_k3_vl.ops.kda.kda_decode import kda_decode
from kimi_k3_vl.ops.kda.kda_prefill import Span, kda_prefill
from kimi_k3_vl.ops.mla import paging
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from tests import oracle
from tests.targets.support import CPU, GPU, Cluster

on_each_device = pytest.mark.parametrize(
    "device", [CPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)


def prompt_plan(case, start=0, stop=None, request=0):
    ids = oracle.expected(case)["long.input_ids"].tolist()
    pages = [1 + 3 * request + page for page in range(3)]
    return SchedulerOutput([ScheduledRequest(ids[start:stop], start, 1 + request, pages)], [])


def assert_chunkings_match(cluster, case, *limits):
    """Each chunking ends its chunks at some of the positions whose logits the oracle kept."""
    want = oracle.expected(case)
    logits = dict(zip((want["long.positions"] + 1).tolist(), want["long.logits"], strict=True))
    ends = sorted(logits)
    for stops in (ends[-1:], ends, ends[::-4][::-1], [1, *ends[-2:]], [64, 129, ends[-1]]):
        steps = itertools.pairwise([0, *stops])
        got = {stop: cluster.step(prompt_plan(case, start, stop))[0] for start, stop in steps}
        kept = [stop for stop in stops if stop in logits]
        pair = (torch.stack([rows[stop] for stop in kept]) for rows in (got, logits))
        oracle.assert_rows_within(*pair, *limits)


@pytest.mark.parametrize("span", [8192, 50], ids=["one span", "several spans"])
def test_every_chunking_matches_the_oracle_in_fp32(span, monkeypatch):
    monkeypatch.setattr(paging, "TOKENS_AT_ONCE", span)
    monkeypatch.setattr(moe, "TOKENS_AT_ONCE", span)
    cluster = Cluster.of_oracle("tiny", Mapping(3), mode="off")
    assert_chunkings_match(cluster, "tiny", oracle.FP32_LIMIT)


@pytest.mark.gpu
@pytest.mark.parametrize("target", routing.TARGETS)
def test_every_chunking_keeps_the_oracles_limits_in_bf16(target, monkeypatch):
    cluster = Cluster.of_oracle("heads128", routing.target_mapping(target), GPU)
    assert_chunkings_match(cluster, "heads128", 0.03, 0.02)
    monkeypatch.setattr(mla, "mla_prefill", functools.partial(mla.mla_prefill, span=128))
    assert_chunkings_match(cluster, "heads128", 0.03, 0.02)


def outputs_of_a_mixed_step(cluster):
    contexts = [prompt_plan("tiny", 0, 9 + 116 * i, i).contexts[0] for i in range(2)]
    cluster.step(prompt_plan("tiny", 0, 5, 2))
    plan = SchedulerOutput(contexts, prompt_plan("tiny", 5, 6, 2).contexts)
    batch, outputs = cluster.forward(plan, AuxLayers((0, 2), mixture=True))
    return [*cluster.logits(batch, outputs), *(each.aux_hidden for each in outputs.values())]


def test_writing_into_consumed_storage_changes_no_bit():
    def with_storage_of_its_own(sublayer):
        return lambda x, *rest, out, **_: out.copy_(sublayer(x.clone(), *rest))

    cluster = Cluster.of_oracle("tiny", Mapping(4), mode="off")
    reusing = outputs_of_a_mixed_step(cluster)
    for model in cluster.models.values():
        model.layers = [
            dataclasses.replace(
                layer,
                attention=with_storage_of_its_own(layer.attention),
                feed_forward=with_storage_of_its_own(layer.feed_forward),
            )
            for layer in model.layers
        ]
    assert all(map(torch.equal, outputs_of_a_mixed_step(cluster), reusing))


def test_sharing_the_rows_between_ranks_changes_only_roundings(monkeypatch):
    cluster = Cluster.of_oracle("tiny", Mapping(4), mode="off")
    shared = outputs_of_a_mixed_step(cluster)
    monkeypatch.setattr(sequence_parallel, "MAX_WIDE_TOKENS", 1000)
    for got, want in zip(shared, outputs_of_a_mixed_step(cluster), strict=True):
        oracle.assert_rows_within(got, want, oracle.FP32_LIMIT)


def kda_example(device, lengths, bias):
    given = kda_prefill.example(
        RandomInputs(device, torch.Generator(device).manual_seed(0)), lengths, 1, bias
    )
    cache = given["cache"]
    return given, KdaCache(cache.conv.clone(), cache.state.clone())


@on_each_device
@pytest.mark.parametrize("bias", [-50, 0, 50], ids=["no decay", "mixed", "decay at its bound"])
def test_a_ragged_batch_with_empty_requests_equals_the_recurrence(device, bias):
    lengths = [45, 0, 0, 16, 1, 2]
    given, stepped = kda_example(device, lengths, bias)
    got, want = kda_prefill(**given), []
    requests = given["projected"].split(lengths), given["slots"][:, None], given["spans"]
    for rows, slot, span in zip(*requests, strict=True):
        if span.fresh:
            stepped.conv[slot], stepped.state[slot] = 0, 0
        want += [kda_decode.reference(row[None], given["core"], stepped, slot) for row in rows]
    want = torch.cat(want).float()
    assert (got - want).norm(dim=1).max() <= 0.03 * want.norm(dim=1).mean()
    assert (given["cache"].state - stepped.state).norm() <= 0.01 * stepped.state.norm()
    assert torch.equal(given["cache"].conv, stepped.conv)


@on_each_device
@pytest.mark.parametrize("bias", [0, 50], ids=["mixed", "decay at its bound"])
def test_later_tokens_leave_earlier_outputs_unchanged(device, bias):
    given, _ = kda_example(device, [40], bias)
    given["spans"] = [Span(40, fresh=True)]
    before = kda_prefill(**given)
    given["projected"][21:] *= -30
    oracle.assert_rows_within(kda_prefill(**given)[:21], before[:21], 0.005)

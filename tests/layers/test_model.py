"""The generic path against the oracle, a sublayer at a time and at odd parallel sizes."""

import dataclasses
import types

import pytest
import torch
import torch.nn.functional as F

from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.config.deployment import Mapping
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.layers import moe
from kimi_k3_vl.ops.core.op import interposed
from kimi_k3_vl.ops.kda.kda_decode import kda_decode
from kimi_k3_vl.ops.kda.kda_prefill import Span, kda_prefill
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from tests import oracle
from tests.targets.support import Cluster, assert_matches_oracle

WANT = oracle.expected("tiny")


@pytest.fixture(scope="module")
def whole():
    alone = types.SimpleNamespace(run=lambda work: [work(Loopback(1))])
    return Cluster.of_oracle("tiny", Mapping(), mode="off", ranks=alone)


def test_each_sublayer_turns_the_oracles_input_into_its_output(whole):
    batch = whole.inputs.load(
        SchedulerOutput([ScheduledRequest(WANT["short.input_ids"].tolist(), 0, 1, [1])], [])
    )
    for i, (layer, cache) in enumerate(zip(whole.models[0].layers, whole.caches[0], strict=True)):
        attention = layer.attention(WANT["short.attn_in"][i], batch, cache)
        oracle.assert_rows_within(attention, WANT["short.attn_out"][i], oracle.FP32_LIMIT)
        feed_forward = layer.feed_forward(WANT["short.ffn_in"][i])
        oracle.assert_rows_within(feed_forward, WANT["short.ffn_out"][i], oracle.FP32_LIMIT)


@pytest.mark.parametrize(("real", "padded"), [(3, 8), (5, 64), (11, 150), (60, 150)])
def test_padding_goes_to_no_expert_and_leaves_the_real_rows(whole, real, padded, monkeypatch):
    monkeypatch.setattr(moe, "TOKENS_AT_ONCE", 100)
    picked, chosen = torch.arange(real) % len(WANT["short.input_ids"]), []
    x = F.pad(WANT["short.ffn_in"][1][picked], (0, 0, 0, padded - real), value=torch.nan)

    def spy(op, args, kwargs):
        result = op.run(*args, **kwargs)
        chosen.extend([result.ids] if op.name == "select_experts" else [])
        return result

    with interposed(spy):
        got = whole.models[0].layers[1].feed_forward(x, real_rows=torch.tensor([real]).int())
    oracle.assert_rows_within(got[:real], WANT["short.ffn_out"][1][picked], oracle.FP32_LIMIT)
    assert torch.cat(chosen)[real:].unique().tolist() == [-1]


def test_a_snapshot_inside_a_step_continues_as_the_oracle_does(whole):
    ids, layer = WANT["short.input_ids"].tolist(), whole.models[0].layers[0].attention
    x, want, cache = WANT["short.attn_in"][0], WANT["short.attn_out"][0], whole.caches[0][0]

    def attend(start, slot, snapshots=()):
        plan = SchedulerOutput([ScheduledRequest(ids[start:], start, slot, [1])], [])
        batch = dataclasses.replace(whole.inputs.load(plan), snapshots=snapshots)
        oracle.assert_rows_within(layer(x[start:], batch, cache), want[start:], oracle.FP32_LIMIT)

    attend(0, 1, ((0, 7, 3), (0, 2, 2)))
    attend(2, 2)
    attend(7, 3)


def test_packed_experts_decode_to_the_oracles_values(whole):
    gate_up, _ = whole.models[0].layers[1].feed_forward.experts.matrices(torch.tensor([0]))
    assert torch.equal(gate_up[0, 0, :4], WANT["mxfp4.w1_rows"])


@pytest.mark.parametrize(
    "mapping",
    [
        Mapping(3),
        Mapping(6, moe_tp_size=3),
        Mapping(12, moe_tp_size=12),
        Mapping(32, moe_ep_size=8),
    ],
    ids=lambda mapping: f"tp{mapping.tp_size}",
)
def test_sizes_that_divide_only_the_heads_match_the_oracle(mapping):
    assert_matches_oracle(Cluster.of_oracle("tiny", mapping, mode="off"), "tiny")


@pytest.mark.parametrize("bias", [-50.0, 50.0], ids=["no decay", "decay at its bound"])
def test_kda_prefill_equals_the_recurrence_at_the_ends_of_its_gate(bias):
    kda = Cluster.of_oracle("tiny", Mapping(), mode="off").models[0].layers[0].attention
    kda.core.dt_bias.fill_(bias)
    projected = torch.randn(45, len(kda.in_proj), generator=torch.Generator().manual_seed(0))
    cache = KdaCache(torch.zeros(2, len(kda.core.conv), 3), torch.zeros(2, 96, 16, 16))
    first, second = torch.arange(2)[:, None]
    stepped = torch.cat([kda_decode(row[None], kda.core, cache, first) for row in projected])
    chunked = kda_prefill(projected, kda.core, cache, second, [Span(45, fresh=True)])
    oracle.assert_rows_within(chunked, stepped, 1e-5)
    oracle.assert_rows_within(cache.state[1].flatten(1), cache.state[0].flatten(1), 1e-5)
    assert torch.equal(cache.conv[1], cache.conv[0])

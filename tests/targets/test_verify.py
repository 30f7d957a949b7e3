"""Verifying drafts, keeping some of them, and the taps that a drafter reads."""

import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.config.deployment import Mapping
from kimi_k3_vl.layers.attn_res import AuxLayers
from kimi_k3_vl.ops.core.maths import rms_norm
from kimi_k3_vl.ops.core.op import interposed
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from tests import oracle
from tests.targets.support import CPU, GPU, Cluster

TARGET = routing.target_mapping("tp16_moetp4ep4")
NO_TAPS = AuxLayers((), mixture=True)
each_model = pytest.mark.parametrize(
    ("case", "mapping", "device", "mode"),
    [
        pytest.param("tiny", Mapping(2), CPU, "off", id="off"),
        pytest.param("tiny", TARGET, CPU, "require", id="target"),
        pytest.param("heads128", TARGET, GPU, "require", id="gpu", marks=pytest.mark.gpu),
    ],
)


def verify(cluster, plan, taps=NO_TAPS, kept=None):
    """The whole logits and rank 0's taps. Commits `kept` rows of each generation."""
    batch, outputs = cluster.forward(plan, taps)
    for caches in cluster.caches.values() if kept and batch.verifies else ():
        caches.commit(
            caches.records(batch.num_tokens), batch.state_slots, batch.kv_lens.new_tensor(kept)
        )
    return cluster.logits(batch, outputs)[0], outputs[0].aux_hidden


def states(cluster):
    """[slots, values] of rank 0's KDA pools."""
    pools = [cache for cache in cluster.caches[0] if isinstance(cache, KdaCache)]
    return torch.cat([x.flatten(1).float() for c in pools for x in (c.conv, c.state)], 1)


@each_model
def test_drafts_get_the_oracles_logits_and_rejected_ones_leave_no_trace(
    case, mapping, device, mode
):
    want, limit = oracle.expected(case), oracle.FP32_LIMIT if device == CPU else 0.03
    ids = want["short.input_ids"].tolist()
    cluster = Cluster.of_oracle(case, mapping, device, mode=mode)
    verify(
        cluster,
        SchedulerOutput([ScheduledRequest(ids[:2], 0, slot, [slot]) for slot in (1, 2, 3)], []),
    )
    cached, bystander, called = {1: 2, 2: 2}, states(cluster)[3], set()
    # Each step: its rows a request, and how many of them each slot keeps.
    for rows, kept in ((8, {1: 1}), (3, {2: 3, 1: 2}), (1, {1: 1}), (9, {1: 4, 2: 1}), (2, {2: 2})):
        right = [ids[cached[slot] : cached[slot] + count] for slot, count in kept.items()]
        drafts = [
            ScheduledRequest(tokens + [7] * (rows - len(tokens)), cached[slot], slot, [slot])
            for slot, tokens in zip(kept, right, strict=True)
        ]
        called.clear()
        with interposed(lambda op, a, k: (called.add(op.name), op.run(*a, **k))[1]):
            logits, _ = verify(cluster, SchedulerOutput([], drafts), kept=list(kept.values()))
        paths = {"kda_verify", "kda_commit"} if rows > 1 else {"kda_decode"}
        assert {name for name in called if name.startswith("kda")} == paths
        assert ("embed_norm" in called) == (mode == "require")
        for got, (slot, count) in zip(logits.split(rows), kept.items(), strict=True):
            rows_kept = want["short.logits"][cached[slot] : cached[slot] + count]
            oracle.assert_rows_within(got[:count], rows_kept, limit)
            cached[slot] += count
    verify(
        cluster,
        SchedulerOutput(
            [ScheduledRequest(ids[: cached[s]], 0, 3 + s, [3 + s]) for s in cached], []
        ),
    )
    oracle.assert_rows_within(states(cluster)[1:3], states(cluster)[4:6], limit)
    assert torch.equal(states(cluster)[3], bystander)


@each_model
def test_a_prompt_and_drafts_share_a_step(case, mapping, device, mode):
    want, limit = oracle.expected(case), oracle.FP32_LIMIT if device == CPU else 0.03
    ids = want["short.input_ids"].tolist()
    cluster = Cluster.of_oracle(case, mapping, device, mode=mode)
    verify(cluster, SchedulerOutput([ScheduledRequest(ids[:3], 0, 1, [1])], []))
    for length in (2, 10):
        logits, _ = verify(
            cluster,
            SchedulerOutput(
                [ScheduledRequest(ids[:length], 0, 2, [2])], [ScheduledRequest(ids[3:7], 3, 1, [1])]
            ),
        )
        oracle.assert_rows_within(logits, want["short.logits"][[length - 1, 3, 4, 5, 6]], limit)


@pytest.mark.parametrize("tokens", [8, 12], ids=["small", "wide"])
def test_taps_are_the_oracles_after_every_layer_and_change_no_logit(tokens):
    want, cluster = oracle.expected("tiny"), Cluster.of_oracle("tiny", TARGET)
    model, plan = (
        cluster.models[0],
        SchedulerOutput(
            [ScheduledRequest(want["short.input_ids"][:tokens].tolist(), 0, 1, [1])], []
        ),
    )
    config, plain = model.config, verify(cluster, plan)[0]
    layers = tuple(range(config.num_layers))
    assert config.attn_res_block_size < config.num_layers
    taps = {}
    for mixture in (False, True):
        logits, features = verify(cluster, plan, AuxLayers(layers, mixture))
        assert torch.equal(logits, plain)
        taps[mixture] = features.unflatten(1, (len(layers), -1))
    outputs = (want["short.attn_out"] + want["short.ffn_out"])[:, :tokens]
    for index, layer in enumerate(model.layers):
        prefix = outputs[index - index % config.attn_res_block_size : index + 1].sum(0)
        oracle.assert_rows_within(taps[False][:, index], prefix, oracle.FP32_LIMIT)
        normed = rms_norm(taps[True][:, index], layer.after_feed_forward.norm, config.eps)
        if index + 1 < config.num_layers:
            oracle.assert_rows_within(
                normed, want["short.attn_in"][index + 1, :tokens], oracle.FP32_LIMIT
            )
    head = torch.cat([each.head for each in cluster.models.values()])[: config.vocab_size]
    oracle.assert_rows_within(normed @ head.T, want["short.logits"][:tokens], oracle.FP32_LIMIT)

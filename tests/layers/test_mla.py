"""MLA's layer against attention written straight from the checkpoint's tensors, with no cache."""

import pytest
import torch

from kimi_k3_vl.batch import Batch, MlaCache
from kimi_k3_vl.config.deployment import Deployment, Mapping, pages_for
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.layers.mla import Mla, absorbs
from kimi_k3_vl.weights.checkpoint import Checkpoint
from kimi_k3_vl.weights.shard import Shard
from tests import oracle
from tests.layers.plain_mla import plain_mla
from tests.targets.support import CPU, GPU

# Each request's cached and new tokens. More prompts than one launch takes come before the drafts.
PROMPTS = [(0, 130), (300, 2), (299, 5), (70, 61), *[(0, 1), (3, 2)] * 31, (200, 1)]
DRAFTS = [(62, 3), (1, 3)]


@pytest.mark.parametrize(
    ("case", "device", "dtype", "limit"),
    [
        ("tiny", CPU, "float32", oracle.FP32_LIMIT),
        pytest.param("heads128", GPU, "bfloat16", 0.02, marks=pytest.mark.gpu),
    ],
    ids=["cpu", "gpu"],
)
def test_a_step_that_mixes_both_forms_and_drafts_equals_plain_attention(case, device, dtype, limit):
    assert {absorbs(new, cached) for cached, new in PROMPTS} == {True, False}
    config = ModelConfig.load(oracle.checkpoint(case))
    weights = Checkpoint(oracle.checkpoint(case), config)
    shard = Shard(Deployment(config, Mapping(), "cpu", dtype), weights, Loopback(1), device)
    name = f"model.layers.{config.is_kda.index(False)}.self_attn"
    layer, requests = Mla(shard, name, Loopback(1)), PROMPTS + DRAFTS
    generator, width = torch.Generator().manual_seed(0), pages_for(max(map(sum, requests)))
    xs = [torch.randn(sum(each), config.hidden_size, generator=generator) for each in requests]
    xs = [x.to(device, shard.dtype) for x in xs]
    table = torch.randperm(len(xs) * width, generator=generator).view(-1, width).int().to(device)
    pool = xs[0].new_full((table.numel(), 64, config.kv_rank + config.rope_dim), torch.nan)

    def step(spans, contexts):
        lens = table.new_tensor([stop for _, _, stop in spans])
        counts = tuple(stop - start for _, start, stop in spans)
        cached = tuple(start for _, start, _ in spans[:contexts])
        batch = Batch(lens, counts, cached, lens, table[[i for i, _, _ in spans]], lens)
        return layer(
            torch.cat([xs[i][start:stop] for i, start, stop in spans]), batch, MlaCache(pool)
        )

    earlier = [(i, 0, cached) for i, (cached, _) in enumerate(requests) if cached]
    step(earlier, len(earlier))
    got = step(
        [(i, cached, cached + new) for i, (cached, new) in enumerate(requests)], len(PROMPTS)
    )
    plain = plain_mla(shard, name)
    want = [plain(x)[cached:] for x, (cached, _) in zip(xs, requests, strict=True)]
    oracle.assert_rows_within(got, torch.cat(want), limit)

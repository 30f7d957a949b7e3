"""Pools past 2^31 elements, and long sequences. A wrapped offset gives finite, wrong numbers."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from kimi_k3_vl.batch import Batch, KdaCache, MlaCache
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.layers.mla import Mla
from kimi_k3_vl.ops.core.op import RandomInputs
from kimi_k3_vl.ops.kda.kda_decode import kda_decode
from kimi_k3_vl.ops.kda.kda_prefill import kda_prefill
from kimi_k3_vl.ops.kda.kda_verify import kda_verify
from kimi_k3_vl.ops.mla.mla_append import mla_append
from kimi_k3_vl.ops.mla.mla_decode import mla_decode
from kimi_k3_vl.ops.mla.paging import example_paging, places
from kimi_k3_vl.ops.spec.draft_append import draft_append
from kimi_k3_vl.ops.spec.draft_attend import draft_attend
from kimi_k3_vl.weights.shard import Shard
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests import oracle
from tests.targets.support import GPU

pytestmark = pytest.mark.gpu


@pytest.fixture
def draw():
    return RandomInputs(GPU, torch.Generator(GPU).manual_seed(0))


def at_the_end_of_a_large_pool(pool):
    """The large pool, and the index at which the small one starts in it."""
    first = 2**31 // pool[0].numel() + 1
    large = pool.new_empty(first + len(pool), *pool.shape[1:])
    large[first:] = pool
    return large, first


def spread_out(pool):
    """The same slots, so far apart that the last starts past 2^31 elements."""
    stride = 2**31 // (len(pool) - 1) // 64 * 64 + 64
    strides = stride, *pool[0].contiguous().stride()
    return torch.empty_strided(pool.shape, strides, dtype=pool.dtype, device=GPU).copy_(pool)


@pytest.mark.parametrize(
    ("op", "spec"),
    [
        (kda_decode, {"requests": 1}),
        (kda_verify, {"requests": 1, "rows": 8}),
        (kda_prefill, {"lengths": [70_001]}),
    ],
    ids=["decode", "verify", "prefill"],
)
def test_kda_in_the_last_slot(draw, op, spec):
    given = op.example(draw, heads=1, **spec)
    small = given.pop("cache")
    given["slots"].fill_(len(small.state) - 1)
    large = KdaCache(spread_out(small.conv), spread_out(small.state), small.record)
    op.compare(op(**given, cache=large), op.reference(cache=small, **given))
    op.compare(large.state, small.state)
    assert torch.equal(large.conv, small.conv)


@pytest.mark.parametrize("each", [1, 8], ids=["decode", "verify"])
@pytest.mark.parametrize("op", [mla_append, mla_decode], ids=lambda op: op.name)
def test_mla_in_the_last_pages(draw, op, each):
    spec = {"heads": 6} if op is mla_decode else {"q_rank": 1536, "ranks": 1}
    given = op.example(draw, lengths=[210_003], each=each, **spec)
    small = given.pop("cache")
    pages, first = at_the_end_of_a_large_pool(small.pages)
    got = op(**given, cache=MlaCache(pages, first + small.page_offset))
    op.compare(got, op.reference(cache=small, **given))
    op.compare(pages[first:], small.pages)


@pytest.mark.parametrize("op", [draft_append, draft_attend], ids=lambda op: op.name)
def test_a_drafter_in_the_last_pages(draw, op):
    spec = {"heads": 6, "causal": False} if op is draft_attend else {"queries": 6}
    given = op.example(draw, starts=[210_003], rows=7, **spec)
    small, rows = given.pop("cache"), given.pop("rows")
    pages, first = at_the_end_of_a_large_pool(small.pages)
    far = dataclasses.replace(rows, page_table=rows.page_table + first * small.page_stride)
    got = op(**given, cache=dataclasses.replace(small, pages=pages), rows=far)
    op.compare(got, op.reference(cache=small, rows=rows, **given))
    op.compare(pages[first:], small.pages)


@pytest.mark.parametrize("new", [70, 200], ids=["absorbed", "expanded"])
def test_mla_prefill_continues_a_long_context_in_the_last_pages(draw, new):
    config, length = ModelConfig.load(REAL_SIZE), 210_003
    shard = Shard(
        Deployment(config, Mapping(16), "sm_90"), SyntheticWeights(config), Loopback(16), GPU
    )
    layer = Mla(shard, f"model.layers.{config.is_kda.index(False)}.self_attn", Loopback(16))
    paging = example_paging(draw, [length])
    pages, first = at_the_end_of_a_large_pool(paging["cache"].pages)
    cache, table = MlaCache(pages, first + 1), paging["page_table"][0]
    latents, gate = draw.normal(new, config.q_rank + 576), draw.normal(new, 6 * 128)
    batch = Batch(table, (new,), (length - new,), paging["kv_lens"], table[None], table)
    got = layer.attend(latents, gate, batch, cache)

    # This is the absorbed form in fp32, in one softmax.
    q_a = F.rms_norm(latents[:, : config.q_rank], [config.q_rank], layer.q_norm, 1e-6)
    own, shared = layer.split_query(F.linear(q_a, layer.q_b).float())
    queries = torch.cat([torch.einsum("thn,hcn->thc", own, layer.k_up.float()), shared], -1)
    rows, order = pages[places(cache, table, 0, length)].float(), torch.arange(length, device=GPU)
    scores = (layer.scale * queries @ rows.T).masked_fill(order > order[-new:, None, None], -1e30)
    want = torch.einsum("thc,hvc->thv", scores.softmax(-1) @ rows[:, :512], layer.v_up.float())
    oracle.assert_rows_within(got, want.flatten(1) * gate.float().sigmoid(), 0.02)

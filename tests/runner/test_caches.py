import pytest
import torch

from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.config import ConfigError, ModelConfig
from kimi_k3_vl.options import CudaGraphConfig, Options
from kimi_k3_vl.runner.caches import CacheLayout
from kimi_k3_vl.runner.graphs import graph_sizes
from kimi_k3_vl.runner.plan import Limits
from kimi_k3_vl.runner.sizing import choose_limits
from tests import oracle

CONFIG = ModelConfig.load(oracle.HERE / "heads128")
# Two KDA layers of two heads a rank, and two MLA layers.
SLOT_BYTES = 2 * (2 * 128 * 128 * 4 + 3 * 2 * 128 * 3 * 2)
PAGE_BYTES = 2 * 64 * 576 * 2


def limits(ranks_per_device, free_bytes, **values):
    options = Options.from_dict({"tensor_parallel_size": 16, "max_batch_size": 4, **values})
    return choose_limits(options, options.deployment(CONFIG, "cpu"), ranks_per_device, free_bytes)


def test_layers_are_interleaved_without_overlap_on_aligned_strides():
    layout = CacheLayout(Options(tensor_parallel_size=16).deployment(CONFIG, "cpu"))
    caches = layout.allocate(Limits(2, 3, 192, 64), torch.device("cpu"))
    views = []
    for cache in caches:
        if isinstance(cache, KdaCache):
            assert (cache.state.shape, cache.conv.shape) == ((3, 2, 128, 128), (3, 768, 3))
            for pool in (cache.state, cache.conv):
                assert pool.stride(0) * pool.element_size() == SLOT_BYTES
                assert all(slot.is_contiguous() and slot.data_ptr() % 16 == 0 for slot in pool)
                views += pool
        else:
            assert cache.pages.is_contiguous() and cache.pages.shape == (8, 64, 576)
            views += cache.pages[cache.page_offset :: layout.page_stride]
    for number, view in enumerate(views):
        view.fill_(number)
    assert all((view == number).all() for number, view in enumerate(views))


def test_on_its_own_gpu_the_cache_takes_the_fraction_of_free_memory_that_states_leave():
    free = 2 * (5 * SLOT_BYTES + 101 * PAGE_BYTES)
    chosen = limits(1, free, kv_cache_config={"free_gpu_memory_fraction": 0.5})
    assert (chosen.slots, chosen.pages, chosen.max_seq_len) == (4, 100, 6400)


@pytest.mark.parametrize("free_bytes", [None, 140 << 30])
def test_ranks_that_share_a_device_take_2_gib_unless_more_is_asked_for(free_bytes):
    assert limits(16, free_bytes).pages == (2 << 30) // 16 // PAGE_BYTES
    assert limits(16, free_bytes, max_seq_len=128_000).pages == 2000
    assert limits(16, free_bytes, kv_cache_config={"max_tokens": 192_000}).pages == 3000


def test_no_more_pages_are_taken_than_a_full_batch_can_use():
    assert limits(1, 140 << 30, max_seq_len=100).pages == 4 * 2


def test_snapshots_take_their_memory_from_the_pages():
    cache = {"free_gpu_memory_fraction": 0.5, "enable_block_reuse": True, "max_state_snapshots": 6}
    chosen = limits(1, 2 * (11 * SLOT_BYTES + 101 * PAGE_BYTES), kv_cache_config=cache)
    assert (chosen.slots, chosen.snapshots, chosen.pages) == (4, 6, 100)


def test_limits_that_do_not_fit_are_refused_with_what_does():
    with pytest.raises(ConfigError, match="max_seq_len is 200, but the cache holds 128 tokens"):
        limits(1, None, max_seq_len=200, kv_cache_config={"max_tokens": 128})
    with pytest.raises(ConfigError, match="holds no cache beside 4 KDA states: lower max_batch"):
        limits(1, 3 * SLOT_BYTES)


@pytest.mark.parametrize(
    ("config", "max_batch_size", "sizes"),
    [
        (None, 8, []),
        (CudaGraphConfig(), 20, [1, 2, 3, 4, 5, 6, 7, 8, 16, 20]),
        (CudaGraphConfig(max_batch_size=2), 20, [1, 2]),
        (CudaGraphConfig(batch_sizes=[4, 1, 64]), 6, [1, 4, 6]),
    ],
)
def test_graph_sizes_stay_within_the_batch_limit(config, max_batch_size, sizes):
    assert graph_sizes(config, max_batch_size) == sizes

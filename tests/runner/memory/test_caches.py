import pytest
import torch

from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.graphs import batch_sizes
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import CudaGraphConfig, Options
from kimi_k3_vl.runner.memory.caches import LayerCaches
from kimi_k3_vl.runner.scheduler.output import Capacity
from tests import oracle

CONFIG = ModelConfig.load(oracle.HERE / "heads128")
# Two KDA layers of two heads a rank, and two MLA layers.
SLOT_BYTES = 2 * (2 * 128 * 128 * 4 + 3 * 2 * 128 * 3 * 2)


def test_layers_are_interleaved_without_overlap_on_aligned_strides():
    layout = CacheSpec.of(Options(tensor_parallel_size=16).deployment(CONFIG, "cpu"))
    caches = LayerCaches(layout, Capacity(2, 3, 192, 64), torch.device("cpu"))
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


@pytest.mark.parametrize(
    ("config", "max_batch_size", "sizes"),
    [
        (None, 8, []),
        (CudaGraphConfig(), 20, [*range(1, 17), 20]),
        (CudaGraphConfig(), 200, [*range(1, 16), *range(16, 129, 8)]),
        (CudaGraphConfig(max_batch_size=2), 20, [1, 2]),
        (CudaGraphConfig(batch_sizes=[4, 1, 64]), 6, [1, 4, 6]),
    ],
)
def test_graph_sizes_stay_within_the_batch_limit(config, max_batch_size, sizes):
    assert batch_sizes(config, max_batch_size) == sizes

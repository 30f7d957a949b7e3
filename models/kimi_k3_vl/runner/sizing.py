"""How many slots and pages a rank's pools get."""

from kimi_k3_vl.config import ConfigError
from kimi_k3_vl.deployment import TOKENS_PER_PAGE, Deployment
from kimi_k3_vl.options import Options
from kimi_k3_vl.runner.caches import CacheLayout
from kimi_k3_vl.runner.plan import Limits, pages_for

# The default for the pages of all ranks together, where they share a CPU or a GPU.
SHARED_DEVICE_BYTES = 2 << 30


def choose_limits(
    options: Options, deployment: Deployment, ranks_per_device: int, free_bytes: int | None
) -> Limits:
    """`free_bytes` is the free memory of the fullest GPU, or None on a CPU."""
    layout, cache = CacheLayout(deployment), options.kv_cache_config
    slots = min(options.max_batch_size, options.max_num_tokens)
    snapshots = (cache.max_state_snapshots or max(8, 2 * slots)) if deployment.block_reuse else 0
    states = slots + snapshots
    longest = options.max_seq_len or deployment.config.max_positions
    pages, remedy = states * pages_for(longest), "raise kv_cache_config.max_tokens"
    if cache.max_tokens:
        pages = min(pages, pages_for(cache.max_tokens))
    elif ranks_per_device > 1 or free_bytes is None:
        default = SHARED_DEVICE_BYTES // ranks_per_device // layout.page_bytes
        pages = min(pages, max(default, pages_for(options.max_seq_len or 1)))
    if free_bytes is not None:
        budget = int(free_bytes * cache.free_gpu_memory_fraction) // ranks_per_device
        fitting = (budget - (1 + states) * layout.slot_bytes) // layout.page_bytes - 1
        if fitting < pages:
            pages = max(0, fitting)
            size = "max_batch_size" + (
                " or kv_cache_config.max_state_snapshots" if snapshots else ""
            )
            remedy = f"lower {size}, or raise kv_cache_config.free_gpu_memory_fraction"
    capacity = pages * TOKENS_PER_PAGE
    if capacity == 0:
        raise ConfigError(
            f"the free GPU memory holds no cache beside {states} KDA states: {remedy}"
        )
    if options.max_seq_len and options.max_seq_len > capacity:
        raise ConfigError(
            f"max_seq_len is {options.max_seq_len}, but the cache holds {capacity} tokens: "
            f"lower max_seq_len, {remedy}"
        )
    return Limits(slots, pages, min(longest, capacity), options.max_num_tokens, snapshots)

"""The step sizes that are captured as CUDA graphs."""

from kimi_k3_vl.config.options import CudaGraphConfig
from kimi_k3_vl.config.thresholds import MAX_SMALL_TOKENS, MAX_WIDE_TOKENS

# A padded prompt wastes less than the gap between two of these. Past the last, a step keeps the
# GPU busy for longer than Python takes to launch it.
_TOKEN_BUCKETS = (
    MAX_SMALL_TOKENS, *range(16, 64, 16), *range(64, 256, 32), *range(256, 1536, 64),
    *range(1536, 2305, 256),
)  # fmt: skip
# Ranks that take turns on one GPU are for tests and the demo, where a quick start matters more.
_FEW_TOKEN_BUCKETS = (32, MAX_WIDE_TOKENS + 32)


def batch_sizes(config: CudaGraphConfig | None, max_batch_size: int) -> list[int]:
    """Every size to 16, where a padding row's experts would cost most, then multiples of 8."""
    if config is None:
        return []
    if config.batch_sizes is not None:
        return sorted({min(size, max_batch_size) for size in config.batch_sizes})
    largest = min(config.max_batch_size or MAX_WIDE_TOKENS, max_batch_size)
    step = MAX_SMALL_TOKENS
    return [*(size for size in range(1, largest) if size < 2 * step or size % step == 0), largest]


def token_buckets(config: CudaGraphConfig | None, most: int, shared_gpu: bool) -> list[int]:
    """The token counts that steps with prompts are padded to. No step has more than `most`."""
    if config is None:
        return []
    buckets = _FEW_TOKEN_BUCKETS if shared_gpu else _TOKEN_BUCKETS
    return sorted(
        {min(n, most) for n in (buckets if config.num_tokens is None else config.num_tokens)}
    )

"""The least time that a step could take on this GPU, by its bytes or by its arithmetic."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.bench import timing
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.deployment import pages_for
from kimi_k3_vl.layers.model import KimiK3
from kimi_k3_vl.layers.moe import LatentMoe
from kimi_k3_vl.ops.moe.mxfp4 import BLOCK_BYTES, Experts


class Floor:
    """The rates are measured: a plain read of 4 GiB, and a square bf16 product of 8,192."""

    def __init__(self, model: KimiK3, cache: CacheSpec) -> None:
        self._cache, self._head_bytes = cache, model.head.nbytes
        moes = [m for layer in model.layers if isinstance(m := layer.feed_forward, LatentMoe)]
        self._expert_bytes = sum(
            m.experts.gate_up[0].nbytes + m.experts.down[0].nbytes for m in moes
        )
        dense, config = list(_dense_weights(model.layers)), model.config
        self._dense_bytes = sum(tensor.nbytes for tensor in dense)
        local_pairs = config.top_k * len(moes[0].router.local) / config.num_experts if moes else 0
        expert_weights = self._expert_bytes * 32 / BLOCK_BYTES
        self._token_flops = 2 * (sum(map(Tensor.numel, dense)) + local_pairs * expert_weights)

        data = torch.randn(1 << 30, device=model.head.device)
        self.bytes_per_ms = data.nbytes / timing.median_ms(timing.captured(data.sum))
        square = data[: 8192**2].view(8192, 8192).bfloat16()
        self.flops_per_ms = 2 * 8192**3 / timing.median_ms(lambda: square @ square.T, 5)

    def ms(self, requests: int, tokens: int, context: int, experts: float) -> float:
        """The roofline. Its bytes are the weights, the pages, and the KDA states read and written.
        Its FLOPs are those of the weights' products."""
        each = 2 * self._cache.slot_bytes + pages_for(context) * self._cache.page_bytes
        weights = self._head_bytes + self._dense_bytes + experts * self._expert_bytes
        return max(
            (weights + requests * each) / self.bytes_per_ms,
            requests * tokens * self._token_flops / self.flops_per_ms,
        )


def _dense_weights(value: Any) -> Iterator[Tensor]:
    is_module = dataclasses.is_dataclass(value) or hasattr(value, "in_proj")
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _dense_weights(item)
    elif is_module and not isinstance(value, Experts):
        yield from _dense_weights(list(vars(value).values()))

"""The decode path's view of the weights. It shares all storage with the generic path."""

from dataclasses import dataclass

from torch import Tensor

from kimi_k3_vl.layers.model import KimiK3, Layer
from kimi_k3_vl.ops.launch import switch

# What is prefetched must survive in L2 beside the weights of the launch that asks for it.
_PREFETCH_BYTES = 24 << 20


@dataclass(frozen=True)
class DecodeLayer:
    layer: Layer
    prefetch: Tensor | None  # the next dense weights, fetched while this layer's last exchange runs


def decode_layers(model: KimiK3) -> list[DecodeLayer]:
    following = [*(layer.attention.in_proj for layer in model.layers[1:]), model.head]
    enabled = switch("KIMI_K3_L2_PREFETCH", False)
    return [
        DecodeLayer(
            layer, weight.view(-1)[: _PREFETCH_BYTES // weight.itemsize] if enabled else None
        )
        for layer, weight in zip(model.layers, following, strict=True)
    ]

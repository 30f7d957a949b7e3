"""Seeded random weights, for benchmarks and `load_format: dummy`."""

import hashlib
import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.weights.checkpoint import Shape, WeightSource, axes_of
from kimi_k3_vl.weights.safetensors import Index


class SyntheticWeights(WeightSource):
    """Random weights, made on the device. A value depends only on the seed, the tensor's name and
    its place in the tensor, so every split over ranks is a split of the same model."""

    # Sublayer outputs stay well under the embedding's size, or a random network would amplify
    # rounding. The first suffix that matches gives the RMS of a matrix's output.
    _GAINS = (
        ("routed_expert_up_proj.weight", 0.1),
        ("routed_expert_down_proj.weight", 1.0),
        ("down_proj.weight", 0.2),
        ("o_proj.weight", 0.3),
        ("res_proj.weight", 0.4),
        ("lm_head.weight", 2.5),
        ("", 1.0),
    )
    _BATCH = 1 << 25  # This many elements are hashed at a time.

    def __init__(self, config: ModelConfig, seed: int = 0) -> None:
        self._config, self._seed = config, seed

    def names(self) -> Collection[str]:
        return ()

    def verify(self) -> None:
        """Nothing is stored, so nothing can disagree with the config."""

    def read_stack(
        self, names: Sequence[str], shape: Shape, device: torch.device, stored: torch.dtype,
        index: Index = (),
    ) -> Tensor:  # fmt: skip
        axes = axes_of(shape, index)
        out = torch.empty(len(names), *map(len, axes), dtype=stored, device=device)
        if out.is_meta or not out.numel():
            return out
        target = out
        if names[0].endswith("weight_packed"):  # Each hash gives eight random bytes.
            target = out.view(torch.int64)
            axes[-1] = range(axes[-1].start // 8, axes[-1].stop // 8)
        keys = torch.tensor([self._key(name) for name in names], device=device)
        step = max(1, self._BATCH // target[:, 0].numel())
        for start in range(0, len(axes[0]), step):
            place = keys
            for axis, size in zip([axes[0][start : start + step], *axes[1:]], shape, strict=True):
                place = place[..., None] * size + torch.arange(axis.start, axis.stop, device=device)
            target[:, start : start + step] = self._values(names[0], shape, _split_mix(place))
        if names[0].endswith("A_log"):
            out[:, max(0, self._config.kda_heads - axes[0].start) :] = 0
        return out

    def _key(self, name: str) -> int:
        digest = hashlib.blake2b(f"{self._seed}/{name}".encode(), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)

    def _values(self, name: str, shape: Shape, bits: Tensor) -> Tensor:
        if name.endswith("weight_packed"):
            return bits
        if name.endswith("weight_scale"):  # Uniform E2M1 codes have an RMS of about 3.
            return (bits & 1) + round(126.5 - math.log2(3 * math.sqrt(32 * shape[1])))
        uniform = bits.float() * (math.sqrt(3) / 2**63)  # Its variance is 1.
        if name.endswith("embed_tokens.weight"):
            return uniform
        if name.endswith("e_score_correction_bias"):
            return uniform / 100
        if name.endswith("dt_bias"):
            return uniform * 2 - 4
        if len(shape) == 1:
            return uniform / 4 + name.endswith("weight")
        gain = next(gain for suffix, gain in self._GAINS if name.endswith(suffix))
        return uniform * (gain / math.sqrt(math.prod(shape[1:])))


def _split_mix(x: Tensor) -> Tensor:
    """SplitMix64's output function. int64 products wrap, and the masks undo sign extension."""
    x = x * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ (x >> 30) & (2**34 - 1)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ (x >> 27) & (2**37 - 1)) * (0x94D049BB133111EB - 2**64)
    return x ^ (x >> 31) & (2**33 - 1)

"""A drafter's checkpoint, and one rank's slices of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.weights.checkpoint import Checkpoint, WeightSource
from kimi_k3_vl.weights.safetensors import CheckpointError
from kimi_k3_vl.weights.shard import read_share

_COPIES = {"embed_tokens.weight", "lm_head.weight"}  # The target model's own are used instead.


def open_drafter(config: DrafterConfig, target: ModelConfig) -> WeightSource:
    """Refuses unknown tensors too, since ignoring one would lower acceptance without an error."""
    source, shapes = Checkpoint(config.directory, target), dict(config.tensors())
    missing, unknown = shapes.keys() - source.names(), source.names() - shapes.keys() - _COPIES
    faults = [
        f"{kind} tensors: {', '.join(sorted(names)[:4])}{', ...' * (len(names) > 4)}"
        for kind, names in (("missing", missing), ("unknown", unknown))
        if names
    ]
    try:
        if faults:
            raise CheckpointError("; ".join(faults))
        for name, shape in shapes.items():
            source.read(name, shape, torch.device("meta"))
    except CheckpointError as error:
        raise CheckpointError(
            f"the drafter in {config.directory} does not fit its config; {error}"
        ) from None
    return source


class DrafterShard:
    """Names are given without their `.weight`. Tensors take the device and dtype of `like`."""

    def __init__(
        self, config: DrafterConfig, source: WeightSource, rank: int, ranks: int, like: Tensor
    ) -> None:
        self._config, self._source, self._like = config, source, like
        self._rank, self._ranks = rank, ranks
        self._shapes = dict(config.tensors())

    def replicated(self, name: str, *index: slice) -> Tensor:
        shape = self._shapes[f"{name}.weight"]
        tensor = self._source.read(f"{name}.weight", shape, self._like.device, index=index)
        return tensor.to(self._like.dtype)

    def shard_padded(self, name: str, axis: int = 0) -> Tensor:
        lengths = {name: self._shapes[f"{name}.weight"][axis]}
        return read_share(self.replicated, lengths, axis, self._rank, self._ranks)

    def shard_heads(self, name: str, axis: int = 0) -> Tensor:
        """Neighbouring ranks hold the same head if there are fewer heads than ranks."""
        dim, ranks = self._config.head_dim, self._ranks
        heads = self._shapes[f"{name}.weight"][axis] // dim
        first = self._rank * heads // ranks
        part = slice(first * dim, (first + max(1, heads // ranks)) * dim)
        return self.replicated(name, *[slice(None)] * axis, part)


@dataclass(frozen=True)
class DrafterLayer:
    input_norm: Tensor
    qkv: Tensor
    out_proj: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor

    @classmethod
    def load(cls, shard: DrafterShard, name: str) -> "DrafterLayer":
        return cls(
            shard.replicated(f"{name}.input_layernorm"),
            torch.cat([shard.shard_heads(f"{name}.self_attn.{part}_proj") for part in "qkv"]),
            shard.shard_heads(f"{name}.self_attn.o_proj", axis=1),
            shard.replicated(f"{name}.post_attention_layernorm"),
            torch.cat([shard.shard_padded(f"{name}.mlp.{part}_proj") for part in ("gate", "up")]),
            shard.shard_padded(f"{name}.mlp.down_proj", axis=1),
        )

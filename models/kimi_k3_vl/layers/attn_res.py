"""Attention Residuals: a sublayer reads a softmax blend of block residuals and a running sum."""

import functools
import os
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.config.environment import positive, switch
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.norm.attn_res import Tap, attn_res
from kimi_k3_vl.weights.shard import Shard

_TOPOLOGIES = {"per_token": "per_token", "persistent": "persistent", "split": "split", "1": "split"}
_MAX_CLUSTERS = 64  # The per-token kernel's clusters for more rows do not all fit a GPU at once.


@dataclass(frozen=True)
class AttnResNorm:
    """The blend and the norm in front of one sublayer, or of the head."""

    query: Tensor  # float32 [hidden]: the blend's norm weight times its projection
    norm: Tensor
    opens_block: bool  # after this blend, the running sum becomes a block residual

    @classmethod
    def load(cls, shard: Shard, name: str, norm: str, opens_block: bool = False) -> "AttnResNorm":
        weight, projection = (
            shard.replicated(f"{name}_{part}.weight") for part in ("norm", "proj")
        )
        return cls(
            weight.float() * projection[0].float(), shard.replicated(f"{norm}.weight"), opens_block
        )


@dataclass(frozen=True)
class Fusion:
    """Which form of the update the generic path takes, by its number of rows."""

    enabled: bool = True
    max_tokens: int = MAX_WIDE_TOKENS  # The per-token kernel takes this many rows.
    topology: str = "per_token"

    def form(self, rows: int, sharded: bool = False) -> str:
        """With `sharded`, they are a rank's share of a long step, which is fused at any count."""
        if not self.enabled:
            return "unfused"
        if self.topology == "per_token" and sharded:
            return _faster_form(rows)
        if self.topology != "persistent" and rows <= self.max_tokens:
            return "per_token"
        return "unfused" if self.topology == "per_token" else "persistent"


def _faster_form(rows: int, parts: int = 1) -> str:
    """Only the per-token kernel adds up several ranks' parts."""
    return "persistent" if rows > _MAX_CLUSTERS and parts == 1 else "per_token"


@functools.cache
def fusion() -> Fusion:
    """From the environment, once, so that capture and replay agree."""
    topology = os.environ.get("KIMI_K3_ATTN_RES_TOPOLOGY", "").strip().lower()
    if topology and topology not in _TOPOLOGIES:
        raise ConfigError(
            f"KIMI_K3_ATTN_RES_TOPOLOGY is {topology!r}; it must be per_token, persistent or split"
        )
    return Fusion(
        switch("KIMI_K3_FUSED_ATTN_RES", True),
        positive("KIMI_K3_FUSED_ATTN_RES_MAX_TOKENS", Fusion.max_tokens),
        _TOPOLOGIES[topology or Fusion.topology],
    )


@dataclass(frozen=True)
class AuxLayers:
    """The layers after which a drafter reads the stream."""

    layers: tuple[int, ...] = ()
    mixture: bool = False  # A tap is the next blend before its norm, or else the running sum.


class ResidualStream:
    """One step's block residuals, running sum and taps, from a stage's first layer on.

    The first stage fills `embedded`, which is the first block. A later stage calls `unpack`.
    """

    def __init__(self, config: ModelConfig, aux: AuxLayers, tokens: int, like: Tensor) -> None:
        # The row after the last block holds the running sum, so freezing it copies nothing.
        self._bank = like.new_empty(config.num_attn_res_blocks + 1, tokens, config.hidden_size)
        self._frozen, self._summing, self._eps = 1, False, config.eps
        self._aux, self._block_size = aux, config.attn_res_block_size
        self.embedded = self._bank[0]
        self.aux_hidden = like.new_empty(tokens, len(aux.layers), config.hidden_size)

    def tap_after(self, layer: int) -> Tap | None:
        if layer not in self._aux.layers:
            return None
        return Tap(self.aux_hidden[:, self._aux.layers.index(layer)], self._aux.mixture)

    def pack(self, x: Tensor, layer: int) -> Tensor:
        """[planes, tokens, hidden] for the stage that begins at `layer`, whose input is `x`.

        The sender has done that layer's blend, so a mixture tap on the boundary is like any other.
        """
        blocks = self._bank[: self._frozen + self._summing]
        return torch.stack([x, *blocks, *self._taps_before(layer)])

    def unpack(self, planes: Tensor, layer: int) -> Tensor:
        """Takes what the stage before packed, and returns the input of `layer`."""
        self._frozen, self._summing = 1 + layer // self._block_size, layer % self._block_size > 0
        live = self._frozen + self._summing
        self._bank[:live].copy_(planes[1 : 1 + live])
        for tap, plane in zip(self._taps_before(layer), planes[1 + live :], strict=True):
            tap.copy_(plane)
        return planes[0]

    def _taps_before(self, layer: int) -> list[Tensor]:
        return [self.aux_hidden[:, i] for i, tap in enumerate(self._aux.layers) if tap < layer]

    def add(
        self, output: Inbox, blend: AttnResNorm, form: str | None = None, tap: Tap | None = None
    ) -> Tensor:
        """Add a sublayer's output, and return the normed input of what follows `blend`."""
        block_residuals, total = self._bank[: self._frozen], self._bank[self._frozen]
        prefix = total if self._summing else None
        self._frozen += blend.opens_block
        self._summing = not blend.opens_block
        form = form or _faster_form(*output.parts.shape[:2])
        if form != "unfused":
            return attn_res(
                output, prefix, block_residuals, blend.query, blend.norm, self._eps, total,
                form == "persistent", tap,
            )  # fmt: skip
        (reduced,) = output.take().unbind(1)
        if prefix is None:
            total.copy_(reduced)
        else:
            total.add_(reduced)
        mixed = attn_res(
            Inbox.of(total), None, block_residuals, blend.query, None, self._eps, None, tap=tap
        )
        return F.rms_norm(mixed, blend.norm.shape, blend.norm, self._eps)

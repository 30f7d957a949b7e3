"""One token of KDA for each request: convolution, gates, recurrence and gated norm."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.ops.comm.lamport import share_of
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.maths import unit
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


@dataclass(frozen=True)
class KdaCore:
    """The weights between KDA's two projections, and the maths on either side of the recurrence.

    A projected row is [q | k | v | output gate | f_a | b | padding]. Kernels take the fields in
    this order.
    """

    conv: Tensor  # float32 [3 * heads * dim, taps]
    f_b: Tensor  # [heads * dim, dim]
    decay_rate: Tensor  # float32 [heads]: exp(A_log)
    dt_bias: Tensor  # float32 [heads * dim]
    norm: Tensor  # float32 [dim]
    decay_bound: float
    eps: float

    def split(self, projected: Tensor) -> list[Tensor]:
        """Raw q, k and v together; the output gate; f_a; b."""
        sizes = [len(self.conv), *self.f_b.shape, len(self.decay_rate)]
        return list(projected[:, : sum(sizes)].split(sizes, 1))

    def heads(self, windows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Windows [tokens, channels, taps] of raw inputs -> fp32 q, k, v [tokens, heads, dim]."""
        mixed = F.silu((windows * self.conv).sum(-1)).to(windows.dtype).float()
        q, k, v = mixed.unflatten(1, (3, -1, len(self.norm))).unbind(1)
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        return q * len(self.norm) ** -0.5, k, v

    def log_decay(self, f_a: Tensor) -> Tensor:
        f = (f_a.float() @ self.f_b.float().T).to(f_a.dtype) + self.dt_bias
        f = f.unflatten(1, (-1, len(self.norm)))
        return self.decay_bound * torch.sigmoid(self.decay_rate[:, None] * f)

    def output(self, o: Tensor, gate: Tensor) -> Tensor:
        normed = unit(o.to(gate.dtype), self.eps) * self.norm
        return (normed.flatten(1) * gate.float().sigmoid()).to(gate.dtype)

    def output_for(self, projected: Tensor, out: Tensor | None) -> Tensor:
        """The caller's buffer for the heads' outputs, or else a new one."""
        return projected.new_empty(projected.shape[0], self.f_b.shape[0]) if out is None else out


def require_slots(cache: KdaCache, slots: Tensor) -> None:
    require(((slots >= 0) & (slots < len(cache.state))).all(), "a slot is outside the pool")


class KdaDecode(Op):
    """Advances each request's slot by its row of `projected`. Returns [requests, heads * dim].

    The kernel reads the pools before `pdl_wait`, so two launches on one pool must not be adjacent.
    Rows that share a slot, as padding does, leave garbage in that slot and in no other.
    """

    MUTATES = ("cache", "out")
    CELLS = (
        Cell("the real step", requests=1, heads=6),
        Cell("the widest step", requests=64, heads=6),
        Cell("one head a rank", requests=3, heads=1),
    )

    def launch(
        self, projected: Tensor, core: KdaCore, cache: KdaCache, slots: Tensor,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        out = core.output_for(projected, out)
        weights = vars(core).values()
        run_cuda("kda_decode", out.device, projected, *weights, cache.conv, cache.state, slots, out)
        return out

    def reference(
        self, projected: Tensor, core: KdaCore, cache: KdaCache, slots: Tensor,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        raw, gate, f_a, b = core.split(projected)
        windows = torch.cat([cache.conv[slots], raw[..., None]], -1)
        cache.conv[slots] = windows[..., 1:]
        q, k, v = core.heads(windows)
        state = cache.state[slots] * core.log_decay(f_a).exp()[:, :, None]
        innovation = b.float().sigmoid()[..., None] * (v - (state * k[:, :, None]).sum(-1))
        state += innovation[..., None] * k[:, :, None]
        cache.state[slots] = state
        o = (state * q[:, :, None]).sum(-1)
        return core.output_for(projected, out).copy_(core.output(o, gate))

    def is_valid(
        self, projected: Tensor, core: KdaCore, cache: KdaCache, slots: Tensor,
        out: Tensor | None = None,
    ) -> None:  # fmt: skip
        require_slots(cache, slots)

    def example(self, draw: RandomInputs, requests: int, heads: int) -> dict[str, Any]:
        width, slots, fp32 = heads * 128, requests + 2, torch.float32
        core = KdaCore(
            conv=draw.normal(3 * width, 4, std=0.5, dtype=fp32),
            f_b=draw.matrix(width, 128),
            decay_rate=draw.normal(heads, std=0.4, dtype=fp32).exp(),
            dt_bias=draw.normal(width, std=2, dtype=fp32) - 3,
            norm=draw.normal(128, dtype=fp32),
            decay_bound=-5.0,
            eps=1e-5,
        )
        cache = KdaCache(  # Slots are strided, as when a host coalesces layers.
            conv=draw.normal(slots, 2, 3 * width, 3)[:, 1],
            state=draw.normal(slots, 2, heads, 128, 128, std=0.1, dtype=fp32)[:, 1],
        )
        return {
            "projected": draw.normal(requests, 4 * width + 128 + share_of(heads, 1)),
            "core": core,
            "cache": cache,
            "slots": draw.distinct(requests, slots),
        }


kda_decode = KdaDecode()

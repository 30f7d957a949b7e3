"""KDA over a token and its drafts, for each request, without moving the pools."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.config.cache import RECORD_PLANES
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.kda.kda_decode import KdaCore, kda_decode, require_slots

MAX_ROWS = 16


class KdaVerify(Op):
    """`projected` holds as many rows for each slot. Returns what as many decode steps would, and
    writes `cache.record`, from which `kda_commit` replays the rows that are kept. Like
    `kda_decode`, the kernel reads the pools before `pdl_wait`.
    """

    MUTATES = ("cache", "out")
    CELLS = (
        Cell("the real step", requests=1, rows=8, heads=6),
        Cell("the widest step", requests=8, rows=8, heads=6),
        Cell("a second pass of one row", requests=3, rows=9, heads=1),
        Cell("the most drafts", requests=2, rows=16, heads=2),
        Cell("fewer rows than the convolution's window", requests=4, rows=2, heads=6),
    )

    def launch(
        self, projected: Tensor, core: KdaCore, cache: KdaCache, slots: Tensor,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        out = core.output_for(projected, out)
        run_cuda(
            "kda_verify", out.device, projected, *vars(core).values(), cache.conv, cache.state,
            slots, out, cache.record,
        )  # fmt: skip
        return out

    def reference(
        self, projected: Tensor, core: KdaCore, cache: KdaCache, slots: Tensor,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        assert cache.record is not None
        raw, gate, f_a, b = core.split(projected)
        inputs = torch.cat([cache.conv[slots], raw.unflatten(0, (len(slots), -1)).mT], -1)
        q, k, v = core.heads(inputs.unfold(2, core.conv.shape[1], 1).transpose(1, 2).flatten(0, 1))
        decay, beta = core.log_decay(f_a).exp(), b.float().sigmoid()[..., None]
        state, each = cache.state[slots], len(projected) // len(slots)
        innovation, o = torch.empty_like(v), torch.empty_like(v)
        for rows in (slice(first, None, each) for first in range(each)):
            state = state * decay[rows, :, None]
            innovation[rows] = beta[rows] * (v[rows] - (state * k[rows, :, None]).sum(-1))
            state += innovation[rows, :, :, None] * k[rows, :, None]
            o[rows] = (state * q[rows, :, None]).sum(-1)
        planes = [x.flatten(1) for x in (raw.float(), k, decay, innovation)]
        cache.record.copy_(torch.cat(planes, 1).view(cache.record.shape))
        return core.output_for(projected, out).copy_(core.output(o, gate))

    def is_valid(
        self, projected: Tensor, core: KdaCore, cache: KdaCache, slots: Tensor,
        out: Tensor | None = None,
    ) -> None:  # fmt: skip
        require_slots(cache, slots)
        require(cache.record is not None, "the cache has no room for a record")

    def example(self, draw: RandomInputs, requests: int, rows: int, heads: int) -> dict[str, Any]:
        given = kda_decode.example(draw, requests, heads)
        record = draw.normal(requests * rows, RECORD_PLANES, heads * 128, dtype=torch.float32)
        return given | {
            "projected": draw.normal(requests * rows, given["projected"].shape[1]),
            "cache": dataclasses.replace(given["cache"], record=record),
        }


kda_verify = KdaVerify()

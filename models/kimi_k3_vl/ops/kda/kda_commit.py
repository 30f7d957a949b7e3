"""Replaying the verified rows that were accepted into the pools of every KDA layer."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.config.cache import RECORD_PLANES
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.kda.kda_decode import kda_decode, require_slots


class KdaCommit(Op):
    """Advances each slot by its first `kept` rows of `records`, which stacks what `kda_verify`
    recorded for each of `caches`.
    """

    MUTATES = ("caches",)
    ULPS = RMS_ULPS = 2.0**-10  # Nothing is rounded to bfloat16.
    CELLS = (
        Cell("the real step", layers=69, rows=8, kept=[5], heads=6),
        Cell("every count", layers=3, rows=8, kept=[3, 1, 8, 0, 2, 7, 4, 6, 5], heads=6),
        Cell("more layers than a launch takes", layers=98, rows=16, kept=[16, 9], heads=1),
    )

    def launch(self, records: Tensor, caches: list[KdaCache], slots: Tensor, kept: Tensor) -> None:
        pools = [cache.conv for cache in caches], [cache.state for cache in caches]
        run_cuda("kda_commit", records.device, records, *pools, slots, kept)

    def reference(
        self, records: Tensor, caches: list[KdaCache], slots: Tensor, kept: Tensor
    ) -> None:
        for record, cache in zip(records.unflatten(1, (len(slots), -1)), caches, strict=True):
            for rows, slot, count in zip(record, slots.tolist(), kept.tolist(), strict=True):
                conv, state = cache.conv[slot], cache.state[slot]
                inputs = torch.cat([conv, rows[:count, :3].flatten(1).T], 1)
                conv.copy_(inputs[:, count:])
                for k, decay, innovation in rows[:count, 3:].unflatten(2, state.shape[:2]):
                    state.mul_(decay[:, None]).add_(innovation[..., None] * k[:, None])

    def is_valid(
        self, records: Tensor, caches: list[KdaCache], slots: Tensor, kept: Tensor
    ) -> None:
        require_slots(caches[0], slots)
        each = records.shape[1] // len(slots)
        require(((kept >= 0) & (kept <= each)).all(), "more rows are kept than were verified")

    def example(
        self, draw: RandomInputs, layers: int, rows: int, kept: list[int], heads: int
    ) -> dict[str, Any]:
        given = [kda_decode.example(draw, len(kept), heads) for _ in range(layers)]
        records = draw.normal(layers, len(kept) * rows, RECORD_PLANES, heads * 128, std=0.5)
        return {
            "records": records.float(),
            "caches": [each["cache"] for each in given],
            "slots": given[0]["slots"],
            "kept": torch.tensor(kept, dtype=torch.int32, device=draw.device),
        }


kda_commit = KdaCommit()

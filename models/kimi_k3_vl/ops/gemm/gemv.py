"""A bf16 matrix times a few tokens, with an optional push to the other ranks."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.config.environment import pdl
from kimi_k3_vl.ops.comm.lamport import Outbox, example_outbox
from kimi_k3_vl.ops.core.build import Kernel
from kimi_k3_vl.ops.core.launch import run
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require

MAX_TOKENS = 8  # the columns of one mma; each further 8 tokens read the weights again
_MAX_TILES = 16  # bounds a block's partial sums to 32 KiB


@dataclass(frozen=True)
class Tiling:
    blocks: int = 132  # the most blocks that share the rows
    ring_kib: int = 96  # shared memory for weights, filled before the input is ready
    l2_kib: int = 0  # of a block's further weights, fetched into L2 by then
    pace: int = 16  # of that fetching, in bytes a clock for each block
    # The next launch may start once this much of the work is done, or with -1, at once.
    release_percent: int = 0
    paired: bool = False  # two blocks halve the columns, and so the input that each reads

    def split(self, rows: int, whole_tiles: bool) -> tuple[int, int]:
        """(tiles a block, rows a tile): the least work a block that covers `rows`."""
        wanted = min(-(-rows // self.blocks), 8 * _MAX_TILES)
        shapes = [
            (-(-wanted // height), height) for height in ([8] if whole_tiles else range(4, 9))
        ]
        return min(shapes, key=lambda shape: (shape[0] * shape[1], shape[0]))


class Gemv(Op):
    """`x` [tokens, k] times `weight` [rows, k], or each head of `x` [tokens, heads, k] times its
    matrix in `weight` [heads, rows, k].

    The leading `outbox.width` outputs are pushed, and the rest returned, in `out` if it is given.
    """

    MUTATES = ("outbox", "out")
    CELLS = (
        Cell("KDA input", tokens=1, rows=3208, k=7168),
        Cell(
            "KDA input, with a prefetch",
            tokens=8,
            rows=3208,
            k=7168,
            l2_kib=128,
            release_percent=60,
        ),
        Cell("MLA input", tokens=3, rows=904, k=7168, pushed=136),
        Cell("MLA query", tokens=2, rows=1152, k=1536),
        Cell("MLA key absorption, in a wide step", tokens=61, rows=512, k=128, heads=6),
        Cell("attention output", tokens=8, rows=7168, k=768, pushed=7168, blocks=112),
        Cell("dense gate and up", tokens=4, rows=4224, k=7168),
        Cell("dense down", tokens=5, rows=7168, k=2112, pushed=7168),
        Cell("MoE front", tokens=7, rows=1048, k=7168, pushed=280, fp32=True),
        Cell("MoE front, paired", tokens=8, rows=1048, k=7168, pushed=280, fp32=True, paired=True),
        Cell("KDA input, paired", tokens=5, rows=3208, k=7168, blocks=115, paired=True),
        Cell("a narrow model, paired", tokens=2, rows=40, k=128, pushed=16, paired=True),
        Cell("MoE tail", tokens=1, rows=7168, k=608, pushed=7168, release_percent=-1),
        Cell("head", tokens=6, rows=10240, k=7168, pushed=10240, fp32=True),
        Cell("the narrowest slice", tokens=2, rows=128, k=24, pushed=128),
        Cell("a long input that ends inside a step", tokens=3, rows=100, k=16896),
    )

    def launch(
        self, x: Tensor, weight: Tensor, tiling: Tiling, outbox: Outbox | None = None,
        fp32: bool = False, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if weight.ndim == 2:
            x, weight = x[:, None], weight[None]
        heads, rows, k = weight.shape
        pushed = outbox.width if outbox else 0
        tiles, height = tiling.split(heads * rows, whole_tiles=bool(pushed) or heads > 1)
        if heads > 1:  # A block must not straddle two heads.
            tiles = math.gcd(rows // height, 1 << (tiles - 1).bit_length())
        if out is None:
            out = x.new_empty(
                len(x), heads * rows - pushed, dtype=torch.float32 if fp32 else x.dtype
            )
        kernel = Kernel.of(
            "gemv", heads=heads, rows=rows, k=k, tiles=tiles, height=height,
            ring_bytes=tiling.ring_kib * 1024, fp32=fp32, pushed=pushed,
            peers=len(outbox.rows) if outbox else 0, l2_bytes=tiling.l2_kib * 1024,
            pace=tiling.pace, release_percent=tiling.release_percent,
            team=2 if tiling.paired and heads == 1 and k % 16 == 0 else 1, pdl=pdl(),
        )  # fmt: skip
        run(
            kernel, x.device, x, weight, out if out.numel() else None,
            *((outbox.rows[0], outbox.offsets) if outbox else (None, None)),
        )  # fmt: skip
        return out

    def reference(
        self, x: Tensor, weight: Tensor, tiling: Tiling, outbox: Outbox | None = None,
        fp32: bool = False, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        if weight.ndim == 2:
            y = x.float() @ weight.float().T
        else:
            y = torch.einsum("thk,hrk->thr", x.float(), weight.float()).flatten(1)
        y = y if fp32 else y.to(x.dtype)
        if outbox:
            outbox.put(y[:, : outbox.width])
            y = y[:, outbox.width :]
        return y if out is None else out.copy_(y)

    def is_valid(
        self, x: Tensor, weight: Tensor, tiling: Tiling, outbox: Outbox | None = None, *_: Any,
        **__: Any,
    ) -> None:  # fmt: skip
        require(x.data_ptr() % 16 == 0 and x.stride(0) % 8 == 0, "x's rows must be 16-byte aligned")
        if outbox:
            require(not outbox.scatter, "a GEMV pushes whole rows, and cannot scatter them")
            require(len(x) <= len(outbox.rows[0]), "the outbox has too few rows")

    def example(
        self, draw: RandomInputs, tokens: int, rows: int, k: int, heads: int = 0, pushed: int = 0,
        fp32: bool = False, **tiling: Any,
    ) -> dict[str, Any]:  # fmt: skip
        x = draw.normal(tokens, heads, k + 64)[..., :k] if heads else draw.normal(tokens, k)
        return {
            "x": x,
            "weight": draw.matrix(heads, rows, k) if heads else draw.matrix(rows, k),
            "tiling": Tiling(**tiling),
            "outbox": example_outbox(x.float() if fp32 else x, 16, pushed) if pushed else None,
            "fp32": fp32,
        }


gemv = Gemv()

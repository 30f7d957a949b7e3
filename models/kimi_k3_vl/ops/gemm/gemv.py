"""A bf16 matrix times the tokens of a decode step, with an optional push to the other ranks."""

import math
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.config.environment import pdl, switch
from kimi_k3_vl.config.thresholds import MAX_SMALL_TOKENS, MAX_WIDE_TOKENS, TOKEN_TILES, token_tile
from kimi_k3_vl.config.tilings import Tiling
from kimi_k3_vl.ops.comm.lamport import Outbox, example_outbox, share_of
from kimi_k3_vl.ops.core.build import Kernel
from kimi_k3_vl.ops.core.launch import run, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require

MAX_GEMV_SPLITS = 2
_MAX_GEMV_TILES = 10  # A tile's sums take 8 registers, and more than this many would spill.
_MAX_GEMM_ROWS = 256  # A block has up to four warpgroups, and a TMA box up to 256 rows.


class Gemv(Op):
    """`x` [tokens, k] times `weight` [rows, k], or each head of `x` [tokens, heads, k] times its
    matrix in `weight` [heads, rows, k].

    The leading `outbox.width` outputs are pushed, or all of them if the outbox scatters. The rest
    are returned. Either kernel reads the weights once: `gemv` holds up to 8 tokens in registers,
    and `skinny_gemm` streams a larger token tile through shared memory.
    """

    MUTATES = ("outbox",)
    CELLS = (
        Cell("KDA input", tokens=1, rows=3208, k=7168),
        Cell("with a prefetch", tokens=8, rows=3208, k=7168, l2_kib=128, release_percent=60),
        Cell("MLA input", tokens=3, rows=904, k=7168, pushed=136),
        Cell("MLA query", tokens=2, rows=1152, k=1536),
        Cell("MLA key absorption", tokens=7, rows=512, k=128, heads=6),
        Cell("attention output", tokens=8, rows=7168, k=768, pushed=7168, blocks=112),
        Cell("dense gate and up", tokens=4, rows=4224, k=7168),
        Cell("dense down", tokens=5, rows=7168, k=2112, pushed=7168),
        Cell("MoE front", tokens=7, rows=1048, k=7168, pushed=280, fp32=True),
        Cell("MoE front, split", tokens=8, rows=1048, k=7168, pushed=280, fp32=True, splits=2),
        Cell("KDA input, split", tokens=5, rows=3208, k=7168, blocks=115, splits=2),
        Cell("a narrow model, split", tokens=2, rows=40, k=128, pushed=16, splits=2),
        Cell("MoE tail", tokens=1, rows=7168, k=608, pushed=7168, release_percent=-1),
        Cell("the MoE tail of 8 ranks", tokens=8, rows=7168, k=1216, pushed=7168, blocks=112),
        Cell("a pipeline of one stage", tokens=3, rows=72, k=2304, blocks=2, pipeline_kib=1),
        Cell("head", tokens=6, rows=10240, k=7168, pushed=10240, fp32=True),
        Cell("a share of the head", tokens=8, rows=10240, k=7168, fp32=True),
        Cell("the narrowest slice", tokens=2, rows=128, k=24, pushed=128),
        Cell("too many stages", tokens=4, rows=160, k=256, blocks=2, splits=2, pipeline_kib=44),
        Cell("a long input", tokens=8, rows=72, k=9216, blocks=3),
        Cell("a long input that ends inside a step", tokens=3, rows=100, k=16896),
        Cell("KDA input, tile 16", tokens=9, rows=3208, k=7168, splits=4, l2_kib=128),
        Cell("KDA input, tile 128", tokens=128, rows=3208, k=7168, splits=8, pipeline_kib=208),
        Cell("MLA input, tile 32", tokens=17, rows=904, k=7168, pushed=136, splits=5),
        Cell("MLA key absorption, tile 64", tokens=61, rows=512, k=128, heads=6),
        Cell("a one-shot push, tile 16", tokens=13, rows=7168, k=768, pushed=7168, blocks=112),
        Cell("a scatter, tile 128", tokens=65, rows=7168, k=608, scatter=True, release_percent=-1),
        Cell("a scatter with padding", tokens=32, rows=200, k=24, scatter=True, blocks=1),
        Cell("MoE front, tile 64", tokens=64, rows=1048, k=7168, pushed=280, fp32=True, splits=8),
        Cell("fewer tokens than splits", tokens=3, rows=520, k=1088, splits=8, blocks=16),
        Cell("the shortest pipeline", tokens=40, rows=520, k=1088, blocks=1, pipeline_kib=1),
    )

    def launch(
        self, x: Tensor, weight: Tensor, tiling: Tiling, outbox: Outbox | None = None,
        fp32: bool = False,
    ) -> Tensor:  # fmt: skip
        kept = weight.shape[:-1].numel() - _pushed(weight, outbox)
        out = x.new_empty(len(x), kept, dtype=torch.float32 if fp32 else x.dtype)
        if weight.ndim == 2:
            x, weight = x[:, None], weight[None]
        scatter = bool(outbox and outbox.scatter)
        peers = (outbox.rows[0], outbox.offsets) if outbox else (None, None)
        results = out if kept else None, *peers
        l2_bytes = 1024 * tiling.l2_kib * switch("KIMI_K3_L2_PREFETCH", default=True)
        schedule = l2_bytes, tiling.pace, tiling.release_percent
        if len(x) <= MAX_SMALL_TOKENS and tiling.splits <= MAX_GEMV_SPLITS and not scatter:
            kernel = _gemv_kernel(weight, tiling, outbox, fp32)
            run(kernel, x.device, x, weight, *results, *schedule)
        else:
            run_cuda(
                "skinny_gemm", x.device, x.transpose(0, 1), weight, *results, scatter,
                max(token_tile(len(x)), TOKEN_TILES[1]), _gemm_rows(weight, tiling), tiling.splits,
                1024 * tiling.pipeline_kib, *schedule,
            )  # fmt: skip
        return out

    def reference(
        self, x: Tensor, weight: Tensor, tiling: Tiling, outbox: Outbox | None = None,
        fp32: bool = False,
    ) -> Tensor:  # fmt: skip
        if weight.ndim == 2:
            y = x.float() @ weight.float().T
        else:
            y = torch.einsum("thk,hrk->thr", x.float(), weight.float()).flatten(1)
        y, pushed = y if fp32 else y.to(x.dtype), _pushed(weight, outbox)
        if outbox:
            outbox.put(y[:, :pushed])
        return y[:, pushed:]

    def is_valid(
        self, x: Tensor, weight: Tensor, tiling: Tiling, outbox: Outbox | None = None,
        fp32: bool = False,
    ) -> None:  # fmt: skip
        require(len(x) <= MAX_WIDE_TOKENS, f"the largest token tile is {MAX_WIDE_TOKENS}")
        require(x.data_ptr() % 16 == 0 and x.stride(0) % 8 == 0, "x's rows must be 16-byte aligned")
        require(not outbox or len(x) <= len(outbox.rows[0]), "the outbox has too few rows")

    def example(
        self, draw: RandomInputs, tokens: int, rows: int, k: int, heads: int = 0, pushed: int = 0,
        scatter: bool = False, fp32: bool = False, **tiling: Any,
    ) -> dict[str, Any]:  # fmt: skip
        x = draw.normal(tokens, heads, k + 64)[..., :k] if heads else draw.normal(tokens, k)
        like, width = x.float() if fp32 else x, share_of(rows, 16) if scatter else pushed
        return {
            "x": x,
            "weight": draw.matrix(heads, rows, k) if heads else draw.matrix(rows, k),
            "tiling": Tiling(**tiling),
            "outbox": example_outbox(like, 16, width, scatter) if width else None,
            "fp32": fp32,
        }


def _pushed(weight: Tensor, outbox: Outbox | None) -> int:
    if outbox is None:
        return 0
    return weight.shape[:-1].numel() if outbox.scatter else outbox.width


def _gemv_kernel(weight: Tensor, tiling: Tiling, outbox: Outbox | None, fp32: bool) -> Kernel:
    heads, rows, k = weight.shape
    # A block takes the tiles that cover its rows with the least work. A push sends whole 16-byte
    # vectors, so it needs tiles of 8 rows.
    wanted = min(-(-heads * rows // tiling.blocks), 8 * _MAX_GEMV_TILES)
    shapes = [(-(-wanted // n), n) for n in ([8] if outbox or heads > 1 else range(4, 9))]
    shapes = [shape for shape in shapes if shape[0] <= _MAX_GEMV_TILES]
    tiles, height = min(shapes, key=lambda shape: (shape[0] * shape[1], shape[0]))
    if heads > 1:  # A block must not straddle two heads.
        tiles = math.gcd(rows // height, 1 << (tiles - 1).bit_length())
    return Kernel.of(
        "gemv", heads=heads, rows=rows, k=k, tiles=tiles, height=height,
        pipeline_bytes=1024 * tiling.pipeline_kib, fp32=fp32, pushed=_pushed(weight, outbox),
        peers=len(outbox.rows) if outbox else 0,
        splits=tiling.splits if heads == 1 and k % 16 == 0 else 1, pdl=pdl(),
    )  # fmt: skip


def _gemm_rows(weight: Tensor, tiling: Tiling) -> int:
    """How many rows each cluster takes."""
    heads, rows, _ = weight.shape
    return min(share_of(rows, max(1, tiling.blocks // (tiling.splits * heads))), _MAX_GEMM_ROWS)


gemv = Gemv()

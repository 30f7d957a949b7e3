"""Multiplying by the MXFP4 units that `ops/moe/mxfp4.py` lays out.

Masking puts a code's bits at the bottom of a bfloat16's exponent, which gives its value times
2^-126 with no table. The other operand is scaled up by 2^100 to keep the products normal, so sums
come out 2^26 too small. A block's scale is applied to its partial sums.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32

from kimi_k3_vl.csrc.dsl import ptx

Fragment = tuple[list[Int32], list[Float32]]  # a word for each mma, and a scale for each row half

UNIT_BYTES = 544
PRESCALE, POSTSCALE = 2.0**100, 2.0**26


def prescaled(word: Int32) -> Int32:
    return ptx.asm("mul.rn.bf16x2 $0, $1, $2;", [word, 0x71807180], [Int32], pure=True)[0]


def load_unit(unit: Int32, lane: Int32) -> list[Fragment]:
    """This lane's part of the two fragments of the unit at a shared address."""
    words = ptx.load(unit + 16 * lane, 4)
    (scales,) = ptx.load(unit + 512 + (lane & 28), 1)
    return [(words[i : i + 2], [_scale(scales, i), _scale(scales, i + 1)]) for i in (0, 2)]


def multiply(fragment: Fragment, x: Sequence[Int32], sums: Sequence[Float32]) -> list[Float32]:
    """Adds a fragment's product to `sums`. `x` is elements 8t to 8t + 7 of column g's block."""
    words, scales = fragment
    block = ptx.mma(_operand(words[0]), x[:2], ptx.zeros(4))
    block = ptx.mma(_operand(words[1]), x[2:], block)
    return [_fma(block[i], scales[i // 2], sums[i]) for i in range(4)]


def _operand(word: Int32) -> list[Int32]:
    return ptx.asm(
        "{ .reg .b32 a, b;"
        "  and.b32 $0, $4, 0x81c081c0;"
        "  shl.b32 a, $4, 4; and.b32 $1, a, 0x81c081c0;"
        "  shf.l.wrap.b32 a, $4, $4, 10; and.b32 $2, a, 0x81c081c0;"
        "  shl.b32 a, $4, 6; and.b32 a, a, 0x80c080c0;"
        "  shr.u32 b, $4, 2; lop3.b32 $3, b, 0x01000100, a, 0xea; }",
        [word], [Int32] * 4, pure=True,
    )  # fmt: skip


def _scale(scales: Int32, byte: int) -> Float32:
    """An E8M0 byte is a float32's exponent field. Byte 0, which means 2^-127, becomes zero."""
    text = f"{{ .reg .b32 e; prmt.b32 e, $1, 0, {0x4440 + byte}; shl.b32 $0, e, 23; }}"
    return ptx.asm(text, [scales], [Float32], pure=True)[0]


def _fma(*operands: Any) -> Float32:
    return ptx.asm("fma.rn.f32 $0, $1, $2, $3;", operands, [Float32], pure=True)[0]

"""MXFP4 expert weights: the published blocks, and the tiles that the kernels read.

A block is 32 weights: 16 bytes of E2M1 codes, low nibble first, then one E8M0 scale. A GPU stores
units instead. A unit is two mma fragments of 16 rows by one block, as four words for each lane of
a warp, then four scales for each of 8 lane rows. `csrc/dsl/mxfp4.py` decodes it.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK_BYTES = 17
UNIT_BYTES = 32 * BLOCK_BYTES

# Where each bit of four published bytes goes in a word. Byte j holds pair j of an mma's A operand,
# and its nibbles the pair's halves. A code becomes a bfloat16 times 2^-126 with its bits at
# 6, 7, 8 and 15, so these are the places from which the fewest shifts and masks get them there.
_BIT_PLACES = [
    (16 * half + place) % 32
    for places in ((6, 7, 8, 15), (2, 3, 4, 11), (-4, -3, -2, 5), (0, 1, 10, 9))
    for half in (0, 1)
    for place in places
]


@dataclass(frozen=True)
class Experts:
    """A rank's slices of its experts: blocks on a CPU, units elsewhere.

    A gate/up tile is 8 gate rows over 8 up rows, and its units are two blocks long. A down tile is
    32 rows, and its units are one block long.
    """

    gate_up: Tensor  # [experts, 2, width, latent / 32, 17] or [experts, tiles, units, 544]
    down: Tensor  # [experts, latent, width / 32, 17] or [experts, tiles, units, 544]

    @classmethod
    def from_blocks(cls, gate_up: Tensor, down: Tensor) -> "Experts":
        blocks = cls(gate_up, down)
        return blocks if down.device.type == "cpu" else blocks.tiled()

    def tiled(self) -> "Experts":
        count, _, width, blocks, _ = self.gate_up.shape
        gate_up = self.gate_up.view(count, 2, width // 8, 8, blocks // 2, 2, BLOCK_BYTES)
        down = self.down.view(count, blocks, 2, 2, 8, width // 32, BLOCK_BYTES)
        return Experts(
            _to_units(gate_up.permute(0, 2, 4, 3, 5, 1, 6)),
            _to_units(down.permute(0, 1, 5, 4, 2, 3, 6)),
        )

    def matrices(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """In fp32: gate and up [n, 2, width, latent], and down [n, latent, width]."""
        gate_up, down = self.gate_up.index_select(0, ids), self.down.index_select(0, ids)
        if down.shape[-1] == UNIT_BYTES:
            gate_up = _from_units(gate_up).permute(0, 5, 1, 3, 2, 4, 6).flatten(4, 5).flatten(2, 3)
            down = _from_units(down).permute(0, 1, 4, 5, 3, 2, 6).flatten(1, 4)
        return decode(gate_up), decode(down)


def to_blocks(codes: Tensor, scales: Tensor) -> Tensor:
    """The published `weight_packed` and `weight_scale` -> [..., rows, blocks, 17]."""
    return torch.cat([codes.unflatten(-1, (-1, 16)), scales[..., None]], -1)


def decode(blocks: Tensor) -> Tensor:
    """[..., blocks, 17] -> fp32 [..., 32 * blocks]."""
    pairs, scales = _value_tables(blocks.device)
    values = _look_up(pairs, blocks[..., :16]).view(torch.float32)
    return values.mul_(_look_up(scales, blocks[..., 16:])).flatten(-2)


def _to_units(blocks: Tensor) -> Tensor:
    """[..., lane row 8, fragment 2, row half 2, 17] -> [..., 544]."""
    codes = blocks[..., :16].unflatten(-1, (4, 2, 2))  # lane column, mma, pair of the row half
    codes = torch.einsum("...gfhtmp->...gtfmph", codes).flatten(-6)
    return torch.cat([_permute_bits(codes, inverse=False), blocks[..., 16].flatten(-3)], -1)


def _from_units(units: Tensor) -> Tensor:
    codes = _permute_bits(units[..., :512], inverse=True).unflatten(-1, (8, 4, 2, 2, 2, 2))
    codes = torch.einsum("...gtfmph->...gfhtmp", codes).flatten(-3)
    return torch.cat([codes, units[..., 512:].unflatten(-1, (8, 2, 2, 1))], -1)


def _permute_bits(data: Tensor, inverse: bool) -> Tensor:
    tables = _bit_tables(data.device, inverse)
    parts = (_look_up(table, data[..., byte::4]) for byte, table in enumerate(tables))
    return functools.reduce(Tensor.bitwise_or_, parts).view(torch.uint8)


def _look_up(table: Tensor, data: Tensor) -> Tensor:
    return table.index_select(0, data.int().flatten()).view(data.shape)


@functools.cache
def _bit_tables(device: torch.device, inverse: bool) -> Tensor:
    """int32 [4, 256]: the bits that each value of each byte sets in the permuted word."""
    places = torch.tensor(_BIT_PLACES)
    places = (places.argsort() if inverse else places).view(4, 1, 8)
    bits = torch.arange(256)[:, None] >> torch.arange(8) & 1
    return (bits << places).sum(-1).int().to(device)


@functools.cache
def _value_tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """For each byte: its two fp32 codes in one int64, and its value as a scale."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    codes, byte = torch.cat([magnitudes, -magnitudes]), torch.arange(256)
    pairs = torch.stack([codes[byte & 15], codes[byte >> 4]], 1).view(torch.int64)[:, 0]
    scales = torch.exp2(byte.double() - 127).float().masked_fill(byte == 255, torch.nan)
    return pairs.to(device), scales.to(device)

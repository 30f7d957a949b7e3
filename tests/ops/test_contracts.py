"""The parts of the ops' contracts that need no GPU."""

import pytest
import torch

from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.ops.core.check import cell_arguments
from kimi_k3_vl.ops.core.op import Cell
from kimi_k3_vl.ops.core.self_check import check_cell
from kimi_k3_vl.ops.gemm.gemv import gemv
from kimi_k3_vl.ops.kda.kda_decode import kda_decode
from kimi_k3_vl.ops.mla.mla_decode import mla_decode
from kimi_k3_vl.ops.moe import mxfp4
from kimi_k3_vl.ops.moe.grouped_experts import grouped_experts
from kimi_k3_vl.ops.norm.embed_norm import embed_norm
from tests.ops.modes import validating

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("op", "argument", "value", "message"),
    [
        (embed_norm, "ids", 100, "vocabulary"),
        (kda_decode, "slots", -1, "slot"),
        (mla_decode, "kv_lens", 0, "length"),
        (mla_decode, "page_table", 10_000, "page"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_index_that_a_kernel_would_follow_blindly_is_invalid(op, argument, value, message):
    arguments = cell_arguments(op, op.CELLS[-1], CPU)
    op.is_valid(**arguments)
    arguments[argument][0] = value
    with validating(), pytest.raises(ValueError, match=message):
        op(**arguments)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x * 1.01,
        lambda x: x.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(9.0)),
        lambda x: x.index_put((torch.tensor(3), torch.tensor(5)), torch.tensor(torch.nan)),
        lambda x: x.roll(1, 0),
    ],
    ids=["a bias of 1%", "one element", "one NaN", "rows swapped"],
)
def test_the_tolerance_passes_a_rounding_and_nothing_worse(spoil):
    want = torch.randn(8, 512, generator=torch.Generator().manual_seed(0))
    gemv.compare(want.bfloat16(), want)
    with pytest.raises(AssertionError, match="gemv differs"):
        gemv.compare(spoil(want), want)


def test_a_block_decodes_by_the_mx_format():
    block = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2 + [128]]).byte()
    magnitudes = [0, 1, 2, 3, 4, 6, 8, 12]
    assert mxfp4.decode(block).tolist() == (magnitudes + [-x for x in magnitudes]) * 2
    block[0, 16] = 255
    assert mxfp4.decode(block).isnan().all()


def test_the_kernels_tiles_hold_the_same_weights_in_the_same_bytes():
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 2, 96, 4, 17), (3, 128, 3, 17)
    blocks = mxfp4.Experts(*(torch.randint(250, s, generator=generator).byte() for s in shapes))
    tiled, ids = blocks.tiled(), torch.tensor([2, 0])
    assert (tiled.gate_up.nbytes, tiled.down.nbytes) == (blocks.gate_up.nbytes, blocks.down.nbytes)
    assert all(map(torch.equal, tiled.matrices(ids), blocks.matrices(ids)))


def test_the_grouped_experts_are_certified_only_on_steps_that_reach_them():
    """A shorter step's routing has another form, so its cell would stop a start on a new GPU."""
    assert min(cell.spec["tokens"] for cell in grouped_experts.CELLS) == MAX_WIDE_TOKENS + 1
    spec = grouped_experts.CELLS[-1].spec
    check_cell(grouped_experts, Cell("the shortest", **spec), CPU)
    with pytest.raises(ValueError, match="so few tokens"):
        check_cell(grouped_experts, Cell("too short", **spec | {"tokens": MAX_WIDE_TOKENS}), CPU)

"""Every op's certified cells: the kernel against the reference, on a GPU."""

import pytest
import torch

from kimi_k3_vl.ops.comm.lamport import SENTINEL
from kimi_k3_vl.ops.core.op import all_ops
from kimi_k3_vl.ops.core.self_check import check_cell

CELLS = [
    pytest.param(op, cell, id=f"{op.name}-{cell.why}") for op in all_ops() for cell in op.CELLS
]


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "cell"), CELLS)
def test_the_kernel_matches_the_reference(op, cell):
    arguments = check_cell(op, cell, torch.device("cuda", 0))
    if (
        (inbox := arguments.get("inbox"))
        and inbox.polled
        and op.name not in ("select_experts", "mla_append")
    ):
        assert (inbox.parts.view(torch.int32) == SENTINEL).all()  # Those two leave padding unread.

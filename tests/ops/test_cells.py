"""Every op's certified cells: the kernel against the reference, on a GPU."""

import pytest
import torch

from kimi_k3_vl.ops.check import cell_arguments, checked_call
from kimi_k3_vl.ops.mailbox import EMPTY
from kimi_k3_vl.ops.op import all_ops

CELLS = [
    pytest.param(op, cell, id=f"{op.name}-{cell.why}") for op in all_ops() for cell in op.CELLS
]


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "cell"), CELLS)
def test_the_kernel_matches_the_reference(op, cell):
    arguments = cell_arguments(op, cell, torch.device("cuda", 0))
    # Outputs come from the allocator, so this is what an element that is never written holds.
    poison = [torch.full((size,), torch.nan, device="cuda") for size in [2**17] * 16 + [2**24]]
    del poison
    checked_call(op, (), arguments)
    if (
        (inbox := arguments.get("inbox"))
        and inbox.polled
        and op.name not in ("route", "mla_append")
    ):
        assert (inbox.parts.view(torch.int32) == EMPTY).all()  # Those two leave padding unread.

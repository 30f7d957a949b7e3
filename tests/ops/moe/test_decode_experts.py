"""What the cells do not hold a decode step's router and experts to."""

import pytest
import torch

from kimi_k3_vl.ops.comm.lamport import SENTINEL
from kimi_k3_vl.ops.core.op import RandomInputs
from kimi_k3_vl.ops.moe.experts import experts
from kimi_k3_vl.ops.moe.select_experts import select_experts
from kimi_k3_vl.ops.moe.token_experts import token_experts

pytestmark = pytest.mark.gpu


@pytest.fixture
def draw():
    device = torch.device("cuda", 0)
    return RandomInputs(device, torch.Generator(device).manual_seed(0))


@pytest.mark.parametrize("tokens", [1, 8, 9, 17, 64])
def test_the_router_leaves_its_inbox_and_counters_ready_for_the_next_step(draw, tokens):
    given = select_experts.example(draw, tokens)
    select_experts(**given)
    assert (given["inbox"].parts.view(torch.int32) == SENTINEL).all()
    assert not given["router"].arrivals.any()


def test_a_single_token_gives_the_same_bits_when_its_inbox_is_filled_again(draw):
    given = token_experts.example(draw, width=192, experts=64, local=range(16, 48))
    parts, row = given["inbox"].parts, given["outbox"].rows[0][0]
    sent = parts.clone()
    token_experts(**given)
    first = row.clone()
    assert not given["router"].arrivals.any()
    parts.copy_(sent)
    row.zero_()
    token_experts(**given)
    assert first.any() and torch.equal(row, first)


def test_a_token_that_is_not_a_number_changes_no_bit_of_the_others(draw):
    given = experts.example(
        draw, tokens=30, width=224, count=32, local=range(8, 16), latent=1920, peers=13
    )
    rows = given["outbox"].rows[0][:30]
    experts(**given)
    before = rows.clone()
    given["routing"].latent[11] = torch.nan
    experts(**given)
    assert (rows != before).any(1).nonzero().flatten().tolist() == [11]

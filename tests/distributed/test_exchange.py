"""The exchanges themselves: `push` at one end, and `gather` or a further `push` at the other."""

import os
import subprocess
import sys

import pytest
import torch

from kimi_k3_vl.distributed.backends.in_process import InProcessRanks
from kimi_k3_vl.distributed.exchange import OneShot, TwoShot
from kimi_k3_vl.ops.comm.gather import gather
from kimi_k3_vl.ops.comm.lamport import SENTINEL, Inbox, Outbox
from kimi_k3_vl.ops.comm.push import push

RANKS, WIDTH = 16, 200  # The width leaves the last shares of a scatter empty.
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


class Sums:
    """Each rank sums its row of `data` twice, through two exchanges that take turns."""

    def __init__(self, kind, device, peer_memory=True):
        device = torch.device(device)
        self.ranks = InProcessRanks(RANKS, device, peer_memory)
        self.pairs = self.ranks.run(
            lambda comm: [kind(comm, 64, WIDTH, torch.bfloat16, device) for _ in range(2)]
        )
        self.data = torch.zeros(RANKS, 64, WIDTH, dtype=torch.bfloat16, device=device)
        self.sums = self.data.new_zeros(RANKS, 2, 64, WIDTH)

    def run(self, tokens):
        def work(comm):
            for exchange, out in zip(self.pairs[comm.rank], self.sums[comm.rank], strict=True):
                push(Inbox.of(self.data[comm.rank, :tokens]), exchange.outbox)
                push(exchange.to_sum(tokens), Outbox.to(out))

        self.ranks.run(work)
        return self.sums[:, :, :tokens]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "peer_memory"), [(OneShot, True), (TwoShot, True), (OneShot, False)]
)
def test_a_sum_is_in_rank_order_and_the_same_bytes_on_every_rank(kind, peer_memory, device):
    sums = Sums(kind, device, peer_memory)
    generator = torch.Generator().manual_seed(0)
    for tokens in (1, 64, 9):
        data = (
            torch.randn(sums.data.shape, generator=generator)
            * 10.0 ** torch.arange(-8, 8)[:, None, None]
        )
        sums.data.copy_(data.roll(3, 0))
        want = torch.zeros(tokens, WIDTH)
        for part in sums.data[:, :tokens].cpu():
            want += part
        assert (sums.run(tokens).cpu().view(torch.int16) == want.bfloat16().view(torch.int16)).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_nan_and_the_empty_markers_own_bits_pass_as_data(dtype, device):
    nans, negative_zeros, infinity = (
        [-1, 0x7FC00000, 0x7FFF7FFF],
        [SENTINEL, 0x8000, SENTINEL + 0x8000],
        0x7F800000,
    )
    words = torch.tensor([[*nans, *negative_zeros, infinity, 1]], dtype=torch.int32, device=device)
    x = words.view(dtype)

    def work(comm):
        exchange = OneShot(comm, 1, x.shape[1], dtype, x.device)
        push(Inbox.of(x), exchange.outbox)
        return gather(exchange.gathered(1))

    for got in InProcessRanks(RANKS, x.device).run(work):
        torch.testing.assert_close(got, x.repeat(1, RANKS), rtol=0, atol=0, equal_nan=True)


def test_reading_the_wrong_exchange_fails():
    def work(comm):
        first, second = (OneShot(comm, 1, 8, torch.float32, torch.device("cpu")) for _ in range(2))
        push(Inbox.of(torch.ones(1, 8)), (second if comm.rank == 3 else first).outbox)
        gather(first.gathered(1))

    with pytest.raises(RuntimeError, match="before every rank had written"):
        InProcessRanks(RANKS, torch.device("cpu")).run(work)


@pytest.mark.gpu
def test_ten_thousand_replays_with_changing_sizes_and_data_are_all_right():
    one, two, graphs = Sums(OneShot, "cuda:0"), Sums(TwoShot, "cuda:0"), []
    wrong, done = torch.zeros(2, dtype=torch.int64, device="cuda")
    for sums, tokens in ((one, 1), (one, 8), (two, 9), (one, 3), (two, 64)):
        sums.run(tokens)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            sums.data.random_(-8, 9)  # Sums of these are exact in any order.
            wrong += (sums.run(tokens) != sums.data[:, :tokens].sum(0)).sum()
            done += 1
    for index in torch.randint(5, (10_000,), generator=torch.Generator().manual_seed(0)).tolist():
        graphs[index].replay()
    assert (wrong.item(), done.item()) == (0, 10_000)


@pytest.mark.gpu
def test_a_peer_that_never_arrives_ends_in_an_error():
    script = """if True:
        import torch
        from kimi_k3_vl.ops.comm.gather import gather
        from kimi_k3_vl.ops.comm.lamport import Inbox, fill_sentinel
        parts = fill_sentinel(torch.empty(1, 16, 4, device="cuda"))
        parts[:, :15] = 1
        gather(Inbox(parts, polled=True)).cpu()
    """
    environment = os.environ | {"KIMI_K3_PEER_TIMEOUT_MS": "200"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=60
    )
    assert done.returncode
    assert "every_rank_pushed_in_time" in done.stderr
